#include "objectives/policy.h"

#include "base/log.h"
#include "parallel/world.h"

namespace gloam {
namespace {

constexpr double kUnusualMaskedShare = 0.1;

}  // namespace

PolicyLoss::PolicyLoss(const PolicySettings& settings, const Batch& batch, Extent extent, const Tensor& advantages,
                       const Tensor& reference)
    : SampleLoss(batch),
      settings_(settings),
      shares_(labels().spread(settings.sequence_mean ? 1 / (labels().counts() * extent.answers)
                                                     : at::ones_like(labels().counts()) / extent.tokens)),
      sampler_(labels().of_tokens(batch.column(kSamplerColumn))),
      advantages_(advantages.defined() ? labels().spread(advantages) : Tensor()),
      teacher_(advantages.defined() ? Tensor() : labels().of_tokens(batch.column(kTeacherColumn))),
      reference_(reference.defined() ? labels().of_rows(reference) : Tensor()) {}

Tensor PolicyLoss::ratios(const Tensor& logprobs, const Tensor& old) const {
  return (settings_.sequence_ratio ? labels().spread(labels().means(logprobs - old)) : logprobs - old).exp();
}

Tensor PolicyLoss::corrections(const Tensor& old) const {
  const Tensor gaps = old - sampler_;
  return gaps.exp().masked_fill(gaps.abs() > std::log(settings_.max_sampler_ratio), 0);
}

// Each is an unbiased estimate of the KL divergence from the reference, and is never negative.
Tensor PolicyLoss::divergences(const Tensor& logprobs) const {
  const Tensor gaps = reference_ - logprobs;
  return gaps.expm1() - gaps;
}

Tensor PolicyLoss::formula(const Tensor& logprobs) const {
  const Tensor old = old_.defined() ? old_ : logprobs.detach();
  const Tensor ratio = ratios(logprobs, old);
  const Tensor advantages = advantages_at(old);
  const Tensor clipped = ratio.clamp(1 - settings_.clip_low, 1 + settings_.clip_high);
  Tensor terms = -corrections(old) * at::minimum(ratio * advantages, clipped * advantages);
  // With the token's ratio, the gradient is that of the divergence itself, and not only of its estimate.
  if (reference_.defined()) terms = terms + settings_.kl_coefficient * (logprobs - old).exp() * divergences(logprobs);
  return (terms * shares_).sum();
}

Json PolicyLoss::review(const Tensor& logprobs) {
  const auto mean_of = [](const Tensor& values) { return values.to(at::kDouble).mean().item<double>(); };
  const Tensor own = labels().of_rows(logprobs);
  Json metrics = Json::object();
  if (!old_.defined()) {
    old_ = own;
    const double gap = mean_of((old_ - sampler_).abs());
    require<SharedError>(gap <= settings_.max_sampler_gap, "the sampler's log-probabilities are ", fixed(gap, 3),
                         " from the trainer's in the mean, which is more than --max-sampler-gap ",
                         settings_.max_sampler_gap, ", so its answers are those of another model. Check a server with ",
                         "`gloam verify --server`, and gloam's own sampler with --dtype float32.");
    metrics = {{"sampler_gap", gap}, {"masked_share", mean_of(corrections(old_) == 0)}};
    if (metrics["masked_share"] > kUnusualMaskedShare) {
      log::warning_once(
          "--max-sampler-ratio masks over a tenth of a step's tokens: see masked_share in metrics.jsonl.");
    }
    if (reference_.defined()) metrics["kl"] = mean_of(divergences(own));
  }
  const Tensor ratio = ratios(own, old_);
  const Tensor advantages = advantages_at(old_);
  clipped_ += mean_of(at::where(advantages > 0, ratio > 1 + settings_.clip_high,
                                (advantages < 0).logical_and(ratio < 1 - settings_.clip_low)));
  metrics["clipped_share"] = clipped_ / static_cast<double>(++reviews_);
  return metrics;
}

}  // namespace gloam
