#include "model/model.h"

#include "device/gpu.h"
#include "formats/checkpoint.h"
#include "formats/config_defaults.h"
#include "model/families/families.h"
#include "model/index_pattern.h"

namespace gloam {
namespace {

constexpr int64_t kMostExperts = int64_t{1} << 17U;  // in all layers: six times GLM-5's

const Family& family_of(const Config& config) {
  const std::string type = config.text("model_type");
  const auto* family = std::ranges::find(kFamilies, type, &Family::model_type);
  std::vector<std::string_view> known;
  known.reserve(kFamilies.size());
  for (const Family& each : kFamilies) known.push_back(each.model_type);
  config.check(family != kFamilies.end(), "model_type is ", type, ", which gloam does not implement. It has ",
               join(known), ".");
  return *family;
}

int64_t count_layers(const Config& config, const ModelSettings& settings, const Mesh& mesh) {
  const int64_t all = config.size("num_hidden_layers");
  const int64_t layers = settings.layers.value_or(all);
  // Declaring that many would itself take gigabytes.
  config.check(all * routed_experts(config) <= kMostExperts, "num_hidden_layers times n_routed_experts is more than ",
               grouped_digits(kMostExperts), ", which is the limit.");
  require<UsageError>(layers <= all, "--layers ", layers, " is more than the model's ", all, ".");
  require<UsageError>(mesh.pipeline.size() <= layers, "--pipeline-parallel ", mesh.pipeline.size(),
                      " is more than the model's ", counted(layers, "layer"), ".");
  return layers;
}

std::string choose_pattern(const Family& family, const Config& config, const ModelSettings& settings, int64_t layers) {
  if (family.indexers == Indexers::kByPattern) return read_index_pattern(config, layers, settings.index_pattern);
  const bool none = family.indexers == Indexers::kNone;
  require<UsageError>(!settings.index_pattern, "--index-pattern has nothing to act on: ", family.model_type, " models ",
                      none ? "have no indexers." : "do not share selections.");
  if (none) return "";
  const std::string pattern = read_index_pattern(config, layers, std::nullopt);
  config.check(pattern.find('S') == std::string::npos, "its IndexShare pattern is ", pattern, ", but ",
               family.model_type, " models do not share selections.");
  return pattern;
}

Json& text_part(Json& config) { return config.contains("text_config") ? config["text_config"] : config; }

// An unknown family is the better message than a key that its config lacks.
Config checked_text_config(const Config& file_config) {
  family_of(file_config);
  return text_config(file_config);
}

}  // namespace

bool announces_mtp(const Config& file_config, const ModelSettings& settings) {
  const Config config = checked_text_config(file_config);
  const int64_t all = config.size("num_hidden_layers");
  return config.integer("num_nextn_predict_layers", 0, 0) > 0 && settings.layers.value_or(all) == all;
}

Model::Model(const Config& config, const ModelSettings& settings, const Mesh& mesh)
    : file_config_(with_rope(config, settings.rope)),
      config_(checked_text_config(file_config_)),
      mesh_(&mesh),
      layers_(count_layers(config_, settings, mesh)),
      mtp_steps_(settings.mtp_steps),
      dense_(settings.dense),
      index_pattern_(choose_pattern(family_of(file_config_), config_, settings, layers_)),
      decoder_(family_of(file_config_)
                   .assemble(Scope(registry_, mesh, layers_, mtp_steps_ > 0, config_.number("initializer_range", 0.02)),
                             config_, index_pattern_)) {
  require<UsageError>(mesh.expert.alone() || has_experts(),
                      "--expert-parallel has nothing to act on: these layers have no experts.");
  require<UsageError>(!dense_ || !index_pattern_.empty(),
                      "--dense-warmup has nothing to act on: this model has no indexer, and attends densely anyway.");
  require<UsageError>(settings.rope.empty() || decoder_.rope.turns(),
                      "--rope-theta and --rope-scaling have nothing to act on: this model has no RoPE.");
  require(!inherits_selection(0), "the IndexShare pattern ", index_pattern_,
          " must have an F at the first layer with sparse attention.");
}

const DecoderLayer& Model::layer(int64_t index) const {
  return index >= layers_ && decoder_.mtp ? decoder_.mtp->layer() : decoder_.layers.at(index);
}

bool Model::can_share_selections() const { return family_of(file_config_).indexers == Indexers::kByPattern; }

void Model::set_dropout(double rate) {
  for (Projection& projection : registry_.projections) {
    if (projection.adapted()) projection.set_dropout(rate);
  }
}

bool Model::has_experts() const { return std::ranges::any_of(registry_.parameters, &Parameter::routed); }

bool Model::inherits_selection(int64_t layer) const {
  for (; layer < layers_; ++layer) {
    const Selector selector = decoder_.layers[layer].mixer().selector();
    if (selector != Selector::kNone) return selector == Selector::kEarlierLayer;
  }
  return false;
}

std::string Model::whole_index_pattern() const {
  const int64_t all = config_.size("num_hidden_layers");
  return layers_ == all ? index_pattern_
                        : index_pattern_ + read_index_pattern(config_, all, std::nullopt).substr(layers_);
}

Json Model::whole_config() const {
  Json config = file_config_.values();
  if (can_share_selections()) write_index_pattern(text_part(config), whole_index_pattern());
  return config;
}

Json Model::own_config() const {
  Json config = whole_config();
  if (layers_ == config_.size("num_hidden_layers")) return config;
  Json& text = text_part(config);
  text["num_hidden_layers"] = layers_;
  if (config_.has("num_nextn_predict_layers")) text["num_nextn_predict_layers"] = 0;
  for (const char* key : {"layer_types", "mlp_layer_types"}) {
    if (config_.has(key)) text[key].erase(text[key].begin() + layers_, text[key].end());
  }
  for (const char* key : {"/linear_attn_config/kda_layers", "/linear_attn_config/full_attn_layers"}) {
    const Json::json_pointer list(key);
    if (text.contains(list) && text[list].is_array()) {
      std::erase_if(text[list].get_ref<Json::array_t&>(), [&](const Json& layer) { return layer >= layers_; });
    }
  }
  if (can_share_selections()) write_index_pattern(text, index_pattern_);
  return config;
}

std::vector<Parameter*> Model::trained_parameters() {
  std::vector<Parameter*> trained;
  for (Parameter& parameter : registry_.parameters) {
    if (parameter.trainable && parameter.placement.held) trained.push_back(&parameter);
  }
  return trained;
}

MicroBatch Model::make_micro_batch(TokenLayout layout, const std::vector<int64_t>& ids, AttentionForm attention) const {
  const ops::Angles angles = decoder_.rope.at(index_tensor(positions_of(layout.runs()), compute_device()));
  return {.layout = std::move(layout),
          .ids = index_tensor(ids, compute_device()),
          .angles = angles,
          .attention = attention,
          .dense = dense_};
}

}  // namespace gloam
