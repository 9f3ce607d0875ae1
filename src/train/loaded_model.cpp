#include "train/loaded_model.h"

#include "base/random.h"
#include "model/adapters.h"
#include "model/checkpoint_writer.h"
#include "model/loading.h"
#include "train/tuning.h"

namespace gloam {
namespace {

// Options that a stored adapter would overrule in silence.
void require_confirmation(const Model& model, const LoraConfig& stored, const TuningSettings& tuning) {
  const auto confirm = [](bool agrees, const char* option) {
    require<UsageError>(agrees, option, " differs from that of --adapter, which keeps its own. Leave one of them out.");
  };
  confirm(!tuning.rank || *tuning.rank == stored.config().size("r", 8), "--lora-rank");
  confirm(!tuning.alpha || *tuning.alpha == stored.config().number("lora_alpha", 8), "--lora-alpha");
  confirm(tuning.targets.empty() || resolve_targets(model, tuning.targets) == adapted_modules(model),
          "--target-modules");
}

}  // namespace

LoadedModel::LoadedModel(Folders folders, const ModelSettings& settings, const TuningSettings& tuning, const Mesh& mesh,
                         const Check& before_loading)
    : folders_(std::move(folders)),
      model_(read_model_config(folders_.model), settings, mesh),
      weights_(read_model_weights(folders_.model, model_.file_config(), in_first_layers(folders_.fetched_layers))),
      fingerprint_(derive(weights_.fingerprint(), to_line(model_.file_config().values()))) {
  choose_what_trains(model_, tuning);
  check_weights(model_, weights_);
  if (folders_.adapter) {
    add_stored(*folders_.adapter, tuning);
  } else if (tuning.tuner == Tuner::kLora) {
    add_fresh(tuning);
  }
  apply_nora(model_, tuning.nora);
  if (before_loading) before_loading(*this);
  load_base(model_, weights_);
}

void LoadedModel::add_stored(const fs::path& folder, const TuningSettings& tuning) {
  const PeftAdapter adapter = PeftAdapter::read(folder, model_.config());
  const bool trains = tuning.tuner == Tuner::kLora;
  adapter.config.config().check(!trains || tuning.drop_dropout || adapter.config.dropout() == 0, "lora_dropout is ",
                                adapter.config.dropout(),
                                ", and gloam trains without dropout, which absorbed attention cannot apply exactly. "
                                "Pass --lora-dropout 0 to go on without it.");
  add_stored_adapter(model_, adapter, weights_, trains);
  require_confirmation(model_, adapter.config, tuning);
  fingerprint_ = derive(derive(fingerprint_, adapter.factors.fingerprint()), to_line(adapter.config.config().values()));
  lora_ = adapter.config.for_saving(adapted_modules(model_), folders_.model_name);
}

void LoadedModel::add_fresh(const TuningSettings& tuning) {
  lora_ = LoraConfig::create(tuning.new_rank(), tuning.new_alpha(), resolve_targets(model_, tuning.new_targets()),
                             folders_.model_name);
  add_fresh_adapter(model_, *lora_, tuning.seed);
}

void LoadedModel::save(const fs::path& folder, std::optional<at::ScalarType> type, bool exact, World& world) const {
  if (lora_) return write_adapter(folder, model_, *lora_, type.value_or(at::kFloat), world);
  std::unordered_map<std::string_view, const Parameter*> trained;
  for (const Parameter& parameter : model_.registry().parameters) {
    if (parameter.changes()) trained.emplace(parameter.name, &parameter);
  }
  CheckpointWriter writer(model_.whole_config(), type, world);
  for (const TensorInfo& tensor : weights_.list()) {
    if (const auto found = trained.find(followed_by(model_, weights_, tensor.name)); found != trained.end()) {
      writer.add_trained(tensor, *found->second, exact ? std::optional(at::kFloat) : std::nullopt);
    } else {
      writer.add_unchanged(weights_, tensor);
    }
  }
  writer.write(folder, folders_.model);
}

void LoadedModel::restore(const fs::path& folder) {
  const Weights saved = lora_ ? PeftAdapter::read(folder, model_.config()).factors
                              : read_model_weights(folder, read_model_config(folder));
  for (Parameter& parameter : model_.registry().parameters) {
    if (parameter.changes()) load(parameter, saved);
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
  return concat(
      model_.file_config().text("model_type"), ", ", counted(model_.layers(), "layer"), ", ",
      counted(base, "parameter"),
      trained == 0 ? "" : concat("; training ", grouped_digits(trained), lora_ ? " in LoRA factors" : " of them"));
}

void check_attention_form(const Model& model, AttentionForm form) {
  const auto can_absorb = [](const DecoderLayer& layer) { return layer.mixer().has_absorbed_form(); };
  require<UsageError>(form != AttentionForm::kAbsorbed || std::ranges::any_of(model.decoder().layers, can_absorb),
                      "--attention absorbed has nothing to act on: this model has no latent attention.");
}

}  // namespace gloam
