#include "objectives/advantages.h"

namespace gloam {
namespace {

constexpr double kLeastDeviation = 1e-4;

Tensor centred(const Tensor& rewards) { return rewards - rewards.nanmean(-1, /*keepdim=*/true); }

}  // namespace

Tensor idle_groups(const Tensor& rewards) {
  return rewards.nan_to_num(-INFINITY).amax(1) <= rewards.nan_to_num(INFINITY).amin(1);
}

Tensor deviations(const Tensor& rewards) {
  return (centred(rewards).square().nansum(-1) / (rewards.isfinite().sum(-1) - 1).clamp_min(0)).sqrt();
}

Tensor advantages_of(const Tensor& rewards, Scaling scaling) {
  Tensor advantages = centred(rewards);
  if (scaling == Scaling::kGroup) advantages /= deviations(rewards).unsqueeze(1) + kLeastDeviation;
  if (scaling == Scaling::kBatch) advantages /= deviations(rewards.flatten()) + kLeastDeviation;
  return advantages.masked_fill(idle_groups(rewards).unsqueeze(1).logical_or(rewards.isnan()), 0);
}

}  // namespace gloam
