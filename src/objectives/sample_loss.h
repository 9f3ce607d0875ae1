// Objectives that are written as a formula over whole samples, and that autograd differentiates.
#pragma once

#include "data/batch.h"
#include "objectives/objective.h"

namespace gloam {

// A batch's labels, in its order. All tensors are on the host, and values are float64.
class Labels {
 public:
  explicit Labels(const Batch& batch);

  // To [labels], from a value for each row, such as a log-probability, or from a column, which has one for each token.
  Tensor of_rows(const Tensor& values) const { return values.index_select(0, rows_).to(at::kDouble); }
  Tensor of_tokens(const Tensor& values) const { return values.index_select(0, rows_ + 1).to(at::kDouble); }

  // Between [labels] and [samples].
  Tensor sums(const Tensor& values) const { return at::zeros_like(counts_).index_add(0, samples_, values); }
  Tensor means(const Tensor& values) const { return sums(values) / counts_; }
  Tensor spread(const Tensor& values) const { return values.index_select(0, samples_); }

  const Tensor& counts() const { return counts_; }  // [samples]

 private:
  Tensor rows_;     // [labels]: the row that predicts each
  Tensor samples_;  // [labels]
  Tensor counts_;
};

class SampleLoss : public Objective {
 public:
  double loss(const Tensor& logprobs) const final { return formula(labels_.of_rows(logprobs)).item<double>(); }
  Tensor weights(const Tensor& logprobs, const Tensor& rows) const final;
  int64_t samples_per_group() const override { return 1; }

 protected:
  explicit SampleLoss(const Batch& batch) : labels_(batch) {}

  const Labels& labels() const { return labels_; }

 private:
  // From the labels' log-probabilities to a sum of terms, each of which depends on one group alone.
  virtual Tensor formula(const Tensor& logprobs) const = 0;

  Labels labels_;
};

}  // namespace gloam
