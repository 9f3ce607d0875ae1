#include "model/layers/sigmoid_router.h"

#include <limits>

#include "formats/config_defaults.h"
#include "ops/scatter.h"
#include "ops/top_k.h"

namespace gloam {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

}  // namespace

SigmoidRouter::SigmoidRouter(const Scope& scope, const Config& config)
    : Router(routed_experts(config), config.size("num_experts_per_tok")),
      backend_(&scope.backend()),
      groups_(config.size("n_group", 1)),
      groups_per_token_(config.size("topk_group", 1)),
      normalise_(config.flag("norm_topk_prob", true)),
      scaling_(config.number("routed_scaling_factor", 2.5)),
      gate_(&scope.projection("gate", experts(), config.size("hidden_size"))),
      bias_(&scope.child("gate")
                 .with_role(Role::kRouterBias)
                 .parameter("e_score_correction_bias", {experts()}, {Initial::kConstant, 0})) {
  gate_->close_to_adapters();
  config.expect("scoring_func", "sigmoid");
  config.expect("topk_method", "noaux_tc");
  config.expect("moe_router_dtype", "float32");
  config.check(experts() % groups_ == 0 && groups_per_token_ <= groups_ &&
                   experts_per_token() <= experts() / groups_ * groups_per_token_,
               "num_experts_per_tok ", experts_per_token(), " cannot be chosen from topk_group ", groups_per_token_,
               " of n_group ", groups_, " equal groups of n_routed_experts ", experts(), ".");
}

Tensor SigmoidRouter::offer_best_groups(const Tensor& scores, const Tensor& taken, Choices& choices) const {
  if (groups_per_token_ == groups_) return scores;
  const Shape by_group{groups_, experts() / groups_};
  const Tensor members = scores.unflatten(1, by_group);
  const Tensor merits = std::get<0>(members.topk(std::min<int64_t>(2, by_group[1]), 2)).sum(2);
  const Tensor favoured = taken.defined() ? merits.masked_fill(taken.unflatten(1, by_group).any(2), kInfinity) : merits;
  const Tensor offered = mask_of(ops::top_k(favoured, groups_per_token_), groups_);
  if (taken.defined()) choices.regret = std::max(choices.regret, ops::regret(merits, offered));
  return members.masked_fill(offered.logical_not().unsqueeze(2), -kInfinity).flatten(1);
}

Routing SigmoidRouter::route(const Tensor& x, Choices& choices) const {
  const Tensor logits = gate_->apply(x, at::kFloat);
  const Tensor scores = logits.sigmoid();
  const Tensor steered = scores.detach() + bias_->working.values;
  // A regret is relative to the size of the scores, which must not include what all biases have in common.
  const auto offer = [&](const Tensor& taken) {
    return offer_best_groups(taken.defined() ? steered - bias_->working.to_float32().mean() : steered, taken, choices);
  };
  choose(offer, backend_->uses_gpu_kernel(x), choices);
  const Tensor weights = ops::gather_distinct(scores, choices.experts);
  return {logits, scores, (normalise_ ? normalised(weights) : weights) * scaling_};
}

}  // namespace gloam
