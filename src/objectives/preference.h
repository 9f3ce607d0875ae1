// Preference tuning. For a sample, S is the sum of its labels' log-probabilities, n their number, and its *gain* is S
// less the same sum under the reference.
#pragma once

#include "objectives/sample_loss.h"

namespace gloam {

enum class Preference : uint8_t { kDpo, kIpo, kSimpo, kOrpo, kKto };

struct PreferenceSettings {
  Preference loss;
  double beta;
  double gamma;            // SimPO's margin
  double sft_coefficient;  // of the mean cross-entropy of the preferred samples' labels
  double desirable_weight;
  double undesirable_weight;

  bool has_reference() const { return loss != Preference::kSimpo && loss != Preference::kOrpo; }
};

// Each chosen sample is followed by its rejected one.
class PairLoss final : public SampleLoss {
 public:
  // reference: [the batch's rows], or undefined for a loss that has none
  PairLoss(const PreferenceSettings& settings, const Batch& batch, const Tensor& reference);

  int64_t samples_per_group() const override { return 2; }
  Json review(const Tensor& logprobs) override;

 private:
  Tensor formula(const Tensor& logprobs) const override;
  Tensor merits(const Tensor& logprobs) const;  // [samples]: the gain, or without a reference S / n

  PreferenceSettings settings_;
  Tensor reference_;  // [labels]
};

// Each sample is desirable or not, and is held against a baseline.
class KtoLoss final : public SampleLoss {
 public:
  // desirable: [samples], boolean. `baseline` estimates the KL divergence from the reference.
  KtoLoss(const PreferenceSettings& settings, const Batch& batch, const Tensor& reference, Tensor desirable,
          double baseline);

  Json review(const Tensor& logprobs) override;

 private:
  Tensor formula(const Tensor& logprobs) const override;
  Tensor leads(const Tensor& logprobs) const;  // [samples]: how far each gain lies on the right side of the baseline

  PreferenceSettings settings_;
  Tensor reference_;  // [labels]
  Tensor desirable_;
  double baseline_;
};

}  // namespace gloam
