#pragma once

#include "data/batch.h"
#include "objectives/objective.h"

namespace gloam {

// Supervised fine-tuning: the mean cross-entropy of the batch's labels, each times its weight.
class Sft final : public Objective {
 public:
  explicit Sft(const Batch& batch);

  double loss(const Tensor& logprobs) const override;
  Tensor weights(const Tensor& logprobs, const Tensor& rows) const override;
  double scale() const override { return 1 / labels_; }
  bool imitates() const override { return true; }

 private:
  double labels_;
  Tensor weights_;  // by the row that predicts the label, on the device
};

}  // namespace gloam
