// The clipped policy loss of GRPO and of on-policy distillation.
//
// A sampled token has three probabilities: the *sampler's*, the *old* one, which the trainer gives it before the
// batch's first update, and the current one. The clips bound the current over the old. The old over the sampler's
// corrects for how the two computed.
#pragma once

#include "objectives/sample_loss.h"

namespace gloam {

// Columns of sampled answers, with each token's log-probability.
inline constexpr const char* kSamplerColumn = "sampler";
inline constexpr const char* kTeacherColumn = "teacher";

struct PolicySettings {
  double temperature;
  double clip_low;
  double clip_high;
  double kl_coefficient;
  bool sequence_mean;        // each answer weighs the same, and not each token
  bool sequence_ratio;       // GSPO: an answer's tokens share the geometric mean of their ratios
  double max_sampler_ratio;  // a token whose correction lies beyond this, either way, is masked
  double max_sampler_gap;    // a larger mean distance between the old and the sampler's log-probabilities is a fault
};

class PolicyLoss final : public SampleLoss {
 public:
  // What the mean is over. That includes answers which the batch leaves out for having no gradient.
  struct Extent {
    int64_t answers;
    int64_t tokens;
  };

  // advantages: [samples], or undefined to take each token's from the teacher's column
  // reference: [the batch's rows], for the KL term
  PolicyLoss(const PolicySettings& settings, const Batch& batch, Extent extent, const Tensor& advantages,
             const Tensor& reference);

  double temperature() const override { return settings_.temperature; }

  // The first call fixes the old log-probabilities, and refuses a sampler that is too far from them.
  Json review(const Tensor& logprobs) override;

 private:
  Tensor formula(const Tensor& logprobs) const override;
  Tensor ratios(const Tensor& logprobs, const Tensor& old) const;
  Tensor advantages_at(const Tensor& old) const { return teacher_.defined() ? teacher_ - old : advantages_; }
  Tensor corrections(const Tensor& old) const;
  Tensor divergences(const Tensor& logprobs) const;

  PolicySettings settings_;
  // All are [labels].
  Tensor shares_;  // of the mean
  Tensor sampler_;
  Tensor advantages_;
  Tensor teacher_;
  Tensor reference_;
  Tensor old_;

  int64_t reviews_ = 0;
  double clipped_ = 0;  // the sum of their shares
};

}  // namespace gloam
