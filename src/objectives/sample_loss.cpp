#include "objectives/sample_loss.h"

#include "parallel/differentiable.h"

namespace gloam {

Labels::Labels(const Batch& batch) {
  std::vector<int64_t> rows;
  std::vector<int64_t> samples;
  std::vector<int64_t> counts;
  for (const Sample& sample : batch.samples()) {
    const int64_t index = std::ssize(counts);
    for (int64_t position = 1; position < sample.size(); ++position) {
      if (sample.labels[position] != kNoLabel) rows.push_back(batch.tokens_of(index).begin + position - 1);
    }
    counts.push_back(sample.labelled());
    samples.resize(rows.size(), index);
  }
  rows_ = index_tensor(rows);
  samples_ = index_tensor(samples);
  counts_ = index_tensor(counts, at::kCPU, at::kDouble);
}

Tensor SampleLoss::weights(const Tensor& logprobs, const Tensor& /*rows*/) const {
  const at::AutoGradMode recording(true);
  const Tensor leaf = logprobs.detach().requires_grad_();
  const Tensor total = formula(labels_.of_rows(leaf));
  return -gradients_of(total, at::ones_like(total), {leaf}).front();
}

}  // namespace gloam
