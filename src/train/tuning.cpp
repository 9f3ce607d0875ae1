#include "train/tuning.h"

namespace gloam {

void choose_what_trains(Model& model, const TuningSettings& tuning) {
  const bool indexers_train = tuning.objective.indexer_coefficient > 0;
  bool has_indexer = false;
  bool has_router = false;
  for (Parameter& parameter : model.registry().parameters) {
    const Role role = parameter.role;
    parameter.trainable =
        (role == Role::kModel && tuning.tuner == Tuner::kFull) || (role == Role::kIndexer && indexers_train);
    parameter.balanced = role == Role::kRouterBias && tuning.router_bias_rate > 0;
    has_indexer = has_indexer || role == Role::kIndexer;
    has_router = has_router || role == Role::kRouterBias;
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
                      "--router-bias-rate has nothing to act on: these layers have no experts.");
  require<UsageError>(has_softmax || !tuning.objective.peak_logits, tuning.qk_clip ? "--qk-clip" : "--log-max-logit",
                      " has nothing to act on: these layers have no softmax attention.");
}

void apply_nora(Model& model, Nora nora) {
  if (nora == Nora::kOff) return;
  for (Parameter& factor : model.registry().parameters) {
    if (!factor.name.ends_with(".lora_A.weight")) continue;
    factor.unit_columns = nora == Nora::kAlways;
    if (nora != Nora::kAtStart || !factor.placement.held) continue;
    const bool sharded = factor.placement.sharding == Sharding::kWeights;
    const Tensor held = sharded ? factor.shard : factor.working.values.detach();
    held.copy_(with_unit_columns(held, sharded ? *factor.placement.replicas : Group()));
  }
}

}  // namespace gloam
