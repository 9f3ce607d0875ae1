#include "weights/loaded_model.h"

#include <unordered_set>

#include "base/log.h"
#include "base/random.h"
#include "device/gpu.h"
#include "formats/adapter_form.h"
#include "model/index_pattern.h"
#include "weights/adapters.h"
#include "weights/base_model.h"
#include "weights/checkpoint_writer.h"
#include "weights/loading.h"

namespace gloam {
namespace {

ModelSettings with_adapters_pattern(ModelSettings settings, const Folders& folders) {
  const std::optional<std::string> pattern = folders.adapter ? read_adapters_pattern(*folders.adapter) : std::nullopt;
  if (!pattern || settings.index_pattern) return settings;
  const int64_t layers = text_config(read_model_config(folders.model)).size("num_hidden_layers");
  require(std::ssize(*pattern) >= layers, folders.adapter.value_or("").string(), " was trained with the pattern ",
          *pattern, ", but this model has ", counted(layers, "layer"), ". Check that the adapter was made for it.");
  log::info("The adapter was trained with --index-pattern ", *pattern, ", which is used.");
  settings.index_pattern = pattern->substr(0, layers);  // the model may be an export of the first layers
  return settings;
}

ModelSettings with_adapters_rope(ModelSettings settings, const Folders& folders) {
  const RopeChange trained = folders.adapter ? read_adapters_rope(*folders.adapter) : RopeChange();
  if (!trained.empty()) {
    log::info(
        "The adapter was trained with other RoPE settings than its base has. They are used, where no option replaces "
        "them.");
  }
  settings.rope = settings.rope.over(trained);
  return settings;
}

std::set<const Parameter*> trained_whole(Model& model, const LoraConfig& config) {
  std::set<const Parameter*> parameters;
  for (const WholeTensor& tensor : whole_tensors(model, config)) {
    if (tensor.parameter->role == Role::kModel) parameters.insert(tensor.parameter);
  }
  return parameters;
}

// Options that a stored adapter would overrule in silence.
void require_confirmation(Model& model, const LoraConfig& stored, const TuningSettings& tuning) {
  const auto confirm = [](bool agrees, const char* option) {
    require<UsageError>(agrees, option, " differs from that of --adapter, which keeps its own. Leave one of them out.");
  };
  confirm(!tuning.rank || *tuning.rank == stored.config().size("r", 8), "--lora-rank");
  confirm(!tuning.alpha || *tuning.alpha == stored.config().number("lora_alpha", 8), "--lora-alpha");
  confirm(!tuning.rank_stabilised || stored.config().flag("use_rslora", false), "--use-rslora");
  if (tuning.targets.empty() && tuning.whole_modules.empty()) return;
  const LoraConfig asked = new_adapter_config(model, tuning, "");
  confirm(tuning.whole_modules.empty() || trained_whole(model, asked) == trained_whole(model, stored),
          "--modules-to-save");
  const std::vector<std::string> adapted = adapted_modules(model);
  confirm(tuning.targets.empty() || resolve_targets(model, tuning.targets) == adapted ||
              asked.config().texts("target_modules") == adapted,
          "--target-modules");
}

void require_loadable_experts(const Model& model) {
  const auto is_adapted_expert = [](const Projection& each) { return each.is_routed() && each.adapted(); };
  const std::string type = model.file_config().text("model_type");
  require<UsageError>(
      peft_reads_single_experts(type) || std::ranges::none_of(model.registry().projections, is_adapted_expert),
      "PEFT would load this adapter without its factors for the routed experts of ", type,
      ". Leave those out of --target-modules, or train them with --tuner full --train-only experts.");
}

}  // namespace

LoadedModel::LoadedModel(Folders folders, const ModelSettings& settings, const TuningSettings& tuning, const Mesh& mesh,
                         const Check& before_loading)
    : folders_(std::move(folders)),
      settings_(with_adapters_rope(with_adapters_pattern(settings, folders_), folders_)),
      given_config_(model_config(folders_)),
      model_(given_config_, settings_, mesh),
      weights_(model_weights(folders_, model_)) {
  check_weights(model_, weights_);
  if (folders_.adapter) {
    add_stored(*folders_.adapter, tuning);
  } else if (tuning.tuner == Tuner::kLora) {
    add_fresh(tuning);
  }
  if (tuning.tuner == Tuner::kLora) require_loadable_experts(model_);
  if (tuning.tuner == Tuner::kLora && !settings_.rope.empty()) {
    log::warning_once(
        "PEFT and the servers take no RoPE settings from an adapter. Merge this one with `gloam export`, which puts "
        "them in the config.");
  }
  model_.set_dropout(dropout());
  if (lora_) whole_ = gloam::whole_tensors(model_, *lora_);
  choose_what_trains(model_, tuning, whole_);
  apply_nora(model_, tuning.nora);
  load_base(model_, weights_, before_loading && before_loading(*this));
  if (stored_) load_whole_tensors(whole_, stored_->factors);
  if (gpu() != nullptr) stack_experts(model_);
}

void LoadedModel::add_stored(const fs::path& folder, const TuningSettings& tuning) {
  const PeftAdapter& adapter = stored_.emplace(PeftAdapter::read(folder, model_.config()));
  const bool trains = tuning.tuner == Tuner::kLora;
  const double dropout = trains ? tuning.dropout.value_or(adapter.config.dropout()) : 0;
  adapter.config.config().check(0 <= dropout && dropout < 1, "lora_dropout must be at least 0, and below 1.");
  if (trains && dropout != adapter.config.dropout()) {
    log::info("The adapter was saved with a dropout of ", adapter.config.dropout(), ", and trains with ", dropout, ".");
  }
  add_stored_adapter(model_, adapter, trains);
  if (tuning.nora != Nora::kOff) require_unit_columns(model_, adapter);
  require_confirmation(model_, adapter.config, tuning);
  lora_ = adapter.config.for_saving(adapted_modules(model_), folders_.model_name, dropout);
}

void LoadedModel::add_fresh(const TuningSettings& tuning) {
  add_fresh_adapter(model_, lora_.emplace(new_adapter_config(model_, tuning, folders_.model_name)), tuning.seed);
}

// PEFT wants every tensor of a whole module, also one that does not train.
Outgoing LoadedModel::outgoing(const WholeTensor& tensor, at::ScalarType type, const World& world) const {
  const Parameter& parameter = *tensor.parameter;
  const TensorInfo info{tensor.name, parameter.role == Role::kRouterBias ? at::kFloat : type, parameter.shape};
  if (parameter.trainable) return sharded_tensor(info, parameter, parameter.shard);
  return {info, [this, &tensor, leads = world.leads()](TensorFileWriter& writer) {
            if (!leads) return;
            writer.write(tensor.name, Box::whole(tensor.parameter->shape),
                         starting_values(*tensor.parameter).to_float32());
          }};
}

Stored LoadedModel::starting_values(const Parameter& parameter) const {
  if (parameter.role == Role::kAdapter) {
    return stored_ ? stored_->factors.view(parameter.name) : at::zeros(parameter.shape);
  }
  const auto whole = std::ranges::find(whole_, &parameter, &WholeTensor::parameter);
  return stored_ && whole != whole_.end() ? stored_->factors.view(whole->name) : weights_.view(parameter.name);
}

void LoadedModel::require_one_pattern() const {
  if (!settings_.index_pattern && !model_.index_pattern().empty()) require_one_index_pattern(model_.config());
}

void LoadedModel::set_text(TextFiles text) {
  const bool is_bases = lora_ && text.fingerprint() == TextFiles(folders_.model).fingerprint();
  text_.emplace(is_bases ? TextFiles() : std::move(text)).require_own();
}

void LoadedModel::save_adapter(const fs::path& folder, const LoraConfig& config, at::ScalarType type,
                               World& world) const {
  std::vector<Outgoing> whole;
  whole.reserve(whole_.size());
  for (const WholeTensor& tensor : whole_) whole.push_back(outgoing(tensor, type, world));
  write_adapter(folder, model_, config, std::move(whole), type, world);
  world.together([&] {
    if (!world.leads()) return;
    if (text_) text_->write(folder);
    if (settings_.index_pattern) write_adapters_pattern(folder, model_.whole_index_pattern());
    if (!settings_.rope.empty()) write_adapters_rope(folder, settings_.rope);
  });
}

bool LoadedModel::saves_only_factors() const { return lora_ && whole_.empty() && lora_->tables().empty(); }

bool LoadedModel::is_rounded_when_saved(std::optional<at::ScalarType> type) const {
  if (type || lora_) return type.value_or(at::kFloat) != at::kFloat;
  return std::ranges::any_of(weights_.list(), [](const TensorInfo& tensor) { return tensor.type != at::kFloat; });
}

bool LoadedModel::saves_plain_bfloat16(std::optional<at::ScalarType> type) const {
  const std::vector<TensorInfo> tensors = weights_.list();
  const auto is_quantized = [](const TensorInfo& tensor) { return tensor.quantized != nullptr; };
  if (lora_ || (!type && std::ranges::any_of(tensors, is_quantized))) return false;
  return type.value_or(weights_.find(model_.decoder().embedding.table().name)->type) == at::kBFloat16;
}

int64_t LoadedModel::least_saved_bytes(std::optional<at::ScalarType> type) const {
  int64_t bytes = 0;
  const auto add = [&](const Shape& shape, at::ScalarType own) {
    bytes += c10::multiply_integers(shape) * static_cast<int64_t>(at::elementSize(type.value_or(own)));
  };
  if (lora_) {
    for (const Parameter& parameter : model_.registry().parameters) {
      if (parameter.trainable) add(parameter.shape, at::kFloat);
    }
  } else {
    for (const TensorInfo& tensor : weights_.list()) add(tensor.shape, tensor.type);
  }
  return bytes;
}

uint64_t LoadedModel::fingerprint(ByteSample sample) const {
  const uint64_t base = derive(weights_.fingerprint(sample), to_line(given_config_.values()));
  if (!stored_) return base;
  return derive(derive(base, stored_->factors.fingerprint(sample)), to_line(stored_->config.config().values()));
}

void LoadedModel::save(const fs::path& folder, std::optional<at::ScalarType> type, bool exact, World& world) const {
  if (lora_) return save_adapter(folder, *lora_, type.value_or(at::kFloat), world);
  std::unordered_map<std::string_view, const Parameter*> trained;
  for (const Parameter& parameter : model_.registry().parameters) {
    if (parameter.changes()) trained.emplace(parameter.name, &parameter);
  }
  Json config = model_.whole_config();
  extend_context(config, longest_trained_);
  CheckpointWriter writer(config, type, world);
  for (const TensorInfo& tensor : weights_.list()) {
    const std::string source = followed_by(model_, weights_, tensor.name);
    if (const auto found = trained.find(source); found != trained.end()) {
      writer.add_trained(tensor, *found->second, exact ? std::optional(at::kFloat) : std::nullopt);
    } else {
      writer.add_unchanged(weights_, tensor, source);
    }
  }
  writer.write(folder, text_.value_or(TextFiles()));
}

void LoadedModel::restore(const fs::path& folder) {
  const Weights saved = lora_ ? PeftAdapter::read(folder, model_.config()).factors
                              : read_model_weights(folder, read_model_config(folder));
  for (Parameter& parameter : model_.registry().parameters) {
    const bool is_saved = lora_ ? parameter.role == Role::kAdapter : saved.find(parameter.name) != nullptr;
    if (parameter.changes() && is_saved) load(parameter, saved, parameter.name);
  }
  for (const WholeTensor& tensor : whole_) {
    if (tensor.parameter->trainable) load(*tensor.parameter, saved, tensor.name);
  }
}

void LoadedModel::check_restorable(const fs::path& folder) const {
  require(fs::exists(folder / kAdapterConfigFile) == lora_.has_value(), folder.string(), " holds ",
          lora_ ? "no adapter" : "an adapter", ". Use the --tuner that it was saved with.");
  if (!lora_) return check_weights(model_, read_model_weights(folder, read_model_config(folder)));
  const PeftAdapter saved = PeftAdapter::read(folder, model_.config());
  for (const Projection& projection : model_.registry().projections) {
    const std::string& name = projection.name();
    const bool is_alike = projection.adapted() == (saved.factors.find(factor_name(name, 'A')) != nullptr) &&
                          (!projection.adapted() || (saved.config.rank(name) == lora_->rank(name) &&
                                                     saved.config.scale(name) == lora_->scale(name)));
    require(is_alike, folder.string(), " adapts ", name,
            " in another way. Use the --target-modules, --lora-rank and --lora-alpha that it was saved with.");
  }
}

// Training moves all of a tensor or none of it, so some rows tell.
void LoadedModel::require_frozen_as_in(const fs::path& folder) const {
  constexpr int64_t kComparedRows = 16;
  std::unordered_set<std::string_view> restored;
  for (const Parameter& parameter : model_.registry().parameters) {
    if (parameter.changes() && !lora_) restored.insert(parameter.name);
  }
  const Weights saved = read_model_weights(folder, read_model_config(folder));
  for (const TensorInfo& tensor : weights_.list()) {
    const TensorInfo* theirs = saved.find(tensor.name);
    if (theirs == nullptr || tensor.shape.empty() || restored.contains(followed_by(model_, weights_, tensor.name))) {
      continue;
    }
    const auto some_of = [&](const Weights& all) {
      return all.view(tensor.name).slice(0, {0, std::min(tensor.shape[0], kComparedRows)}).to_float32();
    };
    require(theirs->shape == tensor.shape && some_of(saved).equal(some_of(weights_)), tensor.name,
            " does not train in this run, and is not in ", weights_.where(), " what it is in ", folder.string(),
            ". Give that checkpoint as --model, or a model that `gloam export` has made of it.");
  }
}

std::string LoadedModel::describe() const {
  int64_t base = 0;
  int64_t trained = 0;
  for (const Parameter& parameter : model_.registry().parameters) {
    const int64_t elements = c10::multiply_integers(parameter.shape);
    if (parameter.role != Role::kAdapter) base += elements;
    if (parameter.trainable) trained += elements;
  }
  const char* in_adapter = whole_.empty() ? " in LoRA factors" : " in LoRA factors and whole modules";
  return concat(model_.file_config().text("model_type"), ", ", counted(model_.layers(), "layer"), ", ",
                counted(base, "parameter"),
                trained == 0 ? "" : concat("; training ", grouped_digits(trained), lora_ ? in_adapter : " of them"));
}

void check_attention_form(const Model& model, AttentionForm form) {
  const auto can_absorb = [](const DecoderLayer& layer) { return layer.mixer().has_absorbed_form(); };
  require<UsageError>(form != AttentionForm::kAbsorbed || std::ranges::any_of(model.decoder().layers, can_absorb),
                      "--attention absorbed has nothing to act on: this model has no latent attention.");
}

}  // namespace gloam
