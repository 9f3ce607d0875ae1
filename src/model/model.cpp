#include "model/model.h"

#include "model/families/families.h"
#include "model/index_pattern.h"

namespace gloam {
namespace {

const Family& family_of(const Config& config) {
  const std::string type = config.text("model_type");
  const auto* family = std::ranges::find(kFamilies, type, &Family::model_type);
  std::vector<std::string_view> known;
  for (const Family& each : kFamilies) known.push_back(each.model_type);
  config.check(family != kFamilies.end(), "model_type is ", type, ", which gloam does not implement. It has ",
               join(known), ".");
  return *family;
}

int64_t count_layers(const Config& config, const ModelSettings& settings, const Mesh& mesh) {
  family_of(config);  // an unknown family is the better message than a key that it lacks
  const int64_t all = config.size("num_hidden_layers");
  const int64_t layers = settings.layers.value_or(all);
  require<UsageError>(layers <= all, "--layers ", layers, " is more than the model's ", all, ".");
  require<UsageError>(mesh.pipeline.size() <= layers, "--pipeline-parallel ", mesh.pipeline.size(),
                      " is more than the model's ", counted(layers, "layer"), ".");
  return layers;
}

std::string choose_pattern(const Config& config, const ModelSettings& settings, int64_t layers) {
  if (family_of(config).has_indexers) return read_index_pattern(config, layers, settings.index_pattern);
  require<UsageError>(!settings.index_pattern, "--index-pattern has nothing to act on: ", config.text("model_type"),
                      " models have no indexers.");
  return "";
}

}  // namespace

Model::Model(Config config, const ModelSettings& settings, const Mesh& mesh)
    : config_(std::move(config)),
      mesh_(&mesh),
      layers_(count_layers(config_, settings, mesh)),
      pattern_chosen_(settings.index_pattern.has_value()),
      index_pattern_(choose_pattern(config_, settings, layers_)),
      decoder_(family_of(config_).assemble(Scope(registry_, mesh, layers_, config_.number("initializer_range", 0.02)),
                                           config_, index_pattern_)) {
  require<UsageError>(mesh.expert.alone() || std::ranges::any_of(registry_.parameters, &Parameter::routed),
                      "--expert-parallel has nothing to act on: these layers have no experts.");
}

Json Model::whole_config() const {
  Json config = config_.values();
  if (pattern_chosen_) {
    const std::string stored = read_index_pattern(config_, config_.size("num_hidden_layers"), std::nullopt);
    write_index_pattern(config, index_pattern_ + stored.substr(layers_));
  }
  return config;
}

Json Model::own_config() const {
  Json config = whole_config();
  if (layers_ == config_.size("num_hidden_layers")) return config;
  config["num_hidden_layers"] = layers_;
  if (config_.has("num_nextn_predict_layers")) config["num_nextn_predict_layers"] = 0;
  for (const char* key : {"layer_types", "mlp_layer_types"}) {
    if (config_.has(key)) config[key].erase(config[key].begin() + layers_, config[key].end());
  }
  if (!index_pattern_.empty()) write_index_pattern(config, index_pattern_);
  return config;
}

std::vector<Parameter*> Model::trained_parameters() {
  std::vector<Parameter*> trained;
  for (Parameter& parameter : registry_.parameters) {
    if (parameter.trainable && parameter.placement.held) trained.push_back(&parameter);
  }
  return trained;
}

Pass Model::make_pass(TokenLayout layout, const std::vector<int64_t>& ids, AttentionForm attention) const {
  const ops::Angles angles = decoder_.rotary.at(index_tensor(positions_of(layout.runs())));
  return {std::move(layout), index_tensor(ids), angles, attention};
}

}  // namespace gloam
