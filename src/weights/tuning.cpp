#include "weights/tuning.h"

#include "base/log.h"
#include "base/name_pattern.h"
#include "weights/adapters.h"

namespace gloam {
namespace {

bool has(const Model& model, const std::function<bool(const Parameter&)>& test) {
  return std::ranges::any_of(model.registry().parameters, test);
}

// What --train-only and --freeze leave free to change.
class Selection {
 public:
  explicit Selection(const TuningSettings& tuning)
      : only_(tuning.train_only.begin(), tuning.train_only.end()),
        frozen_(tuning.freeze.begin(), tuning.freeze.end()) {}

  bool takes(const std::string& name) const {
    const auto matches = [&](const NamePattern& pattern) { return pattern.matches(name); };
    return (only_.empty() || std::ranges::any_of(only_, matches)) && std::ranges::none_of(frozen_, matches);
  }

  // To freeze what is frozen anyway is no mistake, but to ask for what cannot train is.
  void require_matches(const Model& model) const {
    for (const NamePattern& pattern : frozen_) require_match(model, "--freeze", pattern);
    for (const NamePattern& pattern : only_) {
      require_match(model, "--train-only", pattern);
      require<UsageError>(
          has(model, [&](const Parameter& each) { return each.changes() && pattern.matches(each.name); }),
          "--train-only ", pattern.text(),
          " matches only tensors that this run would not train anyway. It narrows what --tuner, --target-modules and "
          "--modules-to-save choose.");
    }
  }

 private:
  static void require_match(const Model& model, const char* option, const NamePattern& pattern) {
    if (has(model, [&](const Parameter& each) { return pattern.matches(each.name); })) return;
    const bool means_tied_head = model.decoder().head.is_tied() && pattern.matches("lm_head.weight");
    fail<UsageError>(option, " ", pattern.text(), " matches no tensor of the layers in use. ",
                     means_tied_head ? "This model's head is its embedding: name embed_tokens."
                                     : "A pattern is some of the dotted parts of a name, such as layers.0-3, "
                                       "self_attn.o_proj or *norm.");
  }

  std::vector<NamePattern> only_;
  std::vector<NamePattern> frozen_;
};

void apply_patterns(Model& model, const TuningSettings& tuning) {
  if (tuning.train_only.empty() && tuning.freeze.empty()) return;
  const Selection selection(tuning);
  selection.require_matches(model);
  for (Parameter& parameter : model.registry().parameters) {
    if (!parameter.changes() || selection.takes(parameter.name)) continue;
    require<UsageError>(!tuning.qk_clip || !parameter.scales_logits, "--qk-clip changes ", parameter.name,
                        ", which --train-only or --freeze holds still. Leave one of them out.");
    parameter.trainable = parameter.balanced = false;
    if (parameter.working.values.defined()) parameter.working.values.requires_grad_(false);  // an adapter's factor
  }
  const auto require_left = [](bool left, const char* what) {
    require<UsageError>(left, "--train-only and --freeze leave nothing ", what, ".");
  };
  const auto changes = [&](Role role) {
    return has(model, [role](const Parameter& each) { return each.role == role && each.changes(); });
  };
  require_left(has(model, &Parameter::trainable), "to train");
  require_left(tuning.losses.indexer_coefficient == 0 || changes(Role::kIndexer), "for --indexer-loss-coef");
  require_left(tuning.router_bias_rate == 0 || changes(Role::kRouterBias), "for --router-bias-rate");
  require_left(tuning.whole_modules.empty() || changes(Role::kModel), "of --modules-to-save");
}

}  // namespace

LoraConfig new_adapter_config(Model& model, const TuningSettings& tuning, const std::string& base_model) {
  std::vector<std::string> modules = resolve_targets(model, tuning.new_targets());
  // B starts at zero, so factors whose B is frozen would never do anything.
  const Selection selection(tuning);
  std::erase_if(modules, [&](const std::string& module) { return !selection.takes(factor_name(module, 'B')); });
  require<UsageError>(!modules.empty(), "--train-only and --freeze leave none of --target-modules to train.");
  return with_whole_modules(
      LoraConfig::create({tuning.new_rank(), tuning.new_alpha(), tuning.dropout.value_or(0), tuning.rank_stabilised},
                         modules, base_model),
      model, tuning.whole_modules);
}

void choose_what_trains(Model& model, const TuningSettings& tuning, std::span<const WholeTensor> whole) {
  const bool indexers_train = tuning.tuner != Tuner::kNone && tuning.losses.indexer_coefficient > 0;
  bool has_indexer = false;
  bool has_router = false;
  for (Parameter& parameter : model.registry().parameters) {
    const Role role = parameter.role;
    if (role == Role::kAdapter) continue;
    parameter.trainable =
        (role == Role::kModel && tuning.tuner == Tuner::kFull) || (role == Role::kIndexer && indexers_train);
    parameter.balanced = role == Role::kRouterBias && tuning.router_bias_rate > 0;
    has_indexer = has_indexer || role == Role::kIndexer;
    has_router = has_router || role == Role::kRouterBias;
  }
  for (const WholeTensor& tensor : whole) {
    tensor.parameter->trainable = tuning.tuner == Tuner::kLora && tensor.parameter->role == Role::kModel;
  }
  bool has_softmax = false;
  for (int64_t layer = 0; layer < model.layers_in_use(); ++layer) {
    has_softmax = has_softmax || model.layer(layer).mixer().softmax_heads().count > 0;
  }

  require<UsageError>(has_indexer || !indexers_train,
                      tuning.tuner == Tuner::kIndexer ? "--tuner indexer" : "--indexer-loss-coef",
                      " has nothing to act on: these layers have no indexer. `gloam export --model-type glm_moe_dsa` "
                      "adds them to dense latent attention.");
  require<UsageError>(has_router || tuning.router_bias_rate == 0,
                      "--router-bias-rate has nothing to act on: these layers have no ",
                      model.has_experts() ? "routers with biases." : "experts.");
  require<UsageError>(model.has_experts() || !tuning.losses.has_router_losses(),
                      tuning.losses.balance_coefficient > 0 ? "--balance-loss-coef" : "--router-z-loss-coef",
                      " has nothing to act on: these layers have no experts.");
  require<UsageError>(has_softmax || !tuning.losses.peak_logits, tuning.qk_clip ? "--qk-clip" : "--log-max-logit",
                      " has nothing to act on: these layers have no softmax attention.");
  require<UsageError>(!tuning.qk_clip || has(model, &Parameter::scales_logits),
                      "--qk-clip has nothing to act on: this model's norms of queries would undo it.");
  if (model.mtp_steps() > 1 && model.config().flag("index_share_for_mtp_iteration", false)) {
    log::warning_once(
        "each of the --mtp-steps selects keys of its own, while this config has servers reuse the first step's.");
  }
  apply_patterns(model, tuning);
}

void apply_nora(Model& model, Nora nora) {
  if (nora == Nora::kOff) return;
  for (Parameter& factor : model.registry().parameters) {
    if (factor.factor != LoraFactor::kA) continue;
    factor.unit_columns = nora == Nora::kAlways;
    if (nora != Nora::kAtStart || !factor.placement.held) continue;
    const bool sharded = factor.placement.sharding == Sharding::kWeights;
    const Tensor held = sharded ? factor.shard : factor.working.values.detach();
    held.copy_(with_unit_columns(held, sharded ? *factor.placement.replicas : Group()));
  }
}

}  // namespace gloam
