#include "model/layers/sigmoid_router.h"

#include <limits>

#include "ops/scatter.h"
#include "ops/top_k.h"

namespace gloam {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

Tensor mask_of(const Tensor& columns, const Tensor& scores) {
  return at::zeros(scores.sizes(), scores.options().dtype(at::kBool)).scatter_(1, columns, true);
}

}  // namespace

SigmoidRouter::SigmoidRouter(const Scope& scope, const Config& config)
    : Router(config.size(config.has("num_experts") ? "num_experts" : "n_routed_experts"),
             config.size("num_experts_per_tok")),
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
  const Tensor offered = mask_of(ops::top_k(favoured, groups_per_token_), merits);
  if (taken.defined()) choices.regret = std::max(choices.regret, ops::regret(merits, offered));
  return members.masked_fill(offered.logical_not().unsqueeze(2), -kInfinity).flatten(1);
}

Tensor SigmoidRouter::route(const Tensor& x, Choices& choices) const {
  const Tensor scores = gate_->apply(x, at::kFloat).sigmoid();
  const Tensor steered = scores.detach() + bias_->working.values;
  if (std::exchange(choices.has_gaps, false) || !choices.experts.defined()) {
    const Tensor offered = offer_best_groups(steered, {}, choices);
    // Scores of bfloat16 activations do not settle ties as another device would anyway, so two sorts are spared.
    const Tensor best = backend_->uses_gpu_kernel(x)
                            ? std::get<1>(offered.topk(experts_per_token(), 1, /*largest=*/true, /*sorted=*/false))
                            : ops::top_k(offered, experts_per_token());
    choices.experts = choices.experts.defined() ? at::where(choices.experts < 0, best, choices.experts) : best;
  } else if (choices.audit) {
    const Tensor taken = mask_of(choices.experts, steered);
    // A regret is relative to the size of the scores, which must not include what all biases have in common.
    const Tensor offered = offer_best_groups(steered - bias_->working.to_float32().mean(), taken, choices);
    choices.regret = std::max(choices.regret, ops::regret(offered, taken));
  }
  const Tensor weights = ops::gather_distinct(scores, choices.experts);
  return (normalise_ ? weights / (weights.sum(1, /*keepdim=*/true) + 1e-20) : weights) * scaling_;
}

}  // namespace gloam
