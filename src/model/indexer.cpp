#include "model/indexer.h"

namespace gloam {
namespace {

constexpr double kKeyNormEpsilon = 1e-6;  // in every implementation, whatever the config's rms_norm_eps

}  // namespace

Indexer::Indexer(const Scope& scope, const Config& config, ops::Pairing pairing)
    : heads_(config.size("index_n_heads")),
      width_(config.size("index_head_dim")),
      slots_(config.size("index_topk")),
      pairing_(pairing),
      query_(&scope.projection("wq_b", heads_ * width_, config.size("q_lora_rank"))),
      key_(&scope.projection("wk", width_, config.size("hidden_size"))),
      key_gain_(&scope.parameter("k_norm.weight", {width_}, {Initial::kConstant, 1})),
      key_bias_(&scope.parameter("k_norm.bias", {width_}, {Initial::kConstant, 0})),
      head_weights_(&scope.projection("weights_proj", heads_, config.size("hidden_size"))) {
  config.check(config.integer("qk_rope_head_dim", 0) <= width_, "qk_rope_head_dim is more than index_head_dim.");
}

Tensor Indexer::keys(const Tensor& own_x, const ops::Angles& own_angles, const Pass& pass) const {
  const Tensor normalised = at::layer_norm(key_->apply(own_x, at::kFloat), {width_}, key_gain_->working.to_float32(),
                                           key_bias_->working.to_float32(), kKeyNormEpsilon);
  const Tensor turned = ops::rotate(normalised.unsqueeze(1), own_angles, 0, pairing_).squeeze(1);
  return pass.all_keys(this, pass.layout.own_to_rows(turned));
}

// All heads vote on every choice, so tensor parallel splits the queries here and not the heads. The scores are float32
// under any --dtype, since a coarser rounding would turn choices.
void Indexer::select(const Tensor& x, const Tensor& query_latent, const Pass& pass, Choices& choices) const {
  const TokenLayout& layout = pass.layout;
  const bool needed = layout.longest_sample() > slots_;
  const bool replayed = choices.selection.defined();
  if ((!needed && pass.cache == nullptr) || (replayed && !choices.audit)) return;

  const at::NoGradGuard no_gradient;
  const Range own = layout.own_rows();
  const Tensor own_x = layout.resident_to_own(x);
  const ops::Angles angles{rows_of(pass.angles.cosines, own), rows_of(pass.angles.sines, own)};
  const Tensor all_keys = keys(own_x, angles, pass);
  if (!needed) return;  // the keys are cached for later tokens

  const Tensor queries = query_->apply(layout.resident_to_own(query_latent), at::kFloat).unflatten(1, {heads_, width_});
  const ops::IndexerInputs inputs{ops::rotate(queries, angles, 0, pairing_),
                                  head_weights_->apply(own_x, at::kFloat) / std::sqrt(heads_ * width_), all_keys};
  const ops::Runs runs = runs_within(layout.runs(), own);
  if (replayed) {
    choices.regret = std::max(choices.regret, ops::selection_regret(inputs, {runs, rows_of(choices.selection, own)}));
  } else {
    choices.selection = layout.own_to_rows(ops::select_keys(inputs, runs, slots_));
  }
}

}  // namespace gloam
