#include "objectives/sft.h"

#include "device/gpu.h"

namespace gloam {

Sft::Sft(const Batch& batch)
    : labels_(static_cast<double>(std::max<int64_t>(batch.labelled(), 1))), weights_(batch.weights_ahead(1)) {
  if (weights_.defined()) weights_ = upload(weights_, compute_device());
}

double Sft::loss(const Tensor& logprobs) const {
  return -(weights_.defined() ? logprobs * weights_.cpu() : logprobs).sum(at::kDouble).item<double>() / labels_;
}

Tensor Sft::weights(const Tensor& /*logprobs*/, const Tensor& rows) const {
  return weights_.defined() ? weights_.index_select(0, rows) : Tensor();
}

}  // namespace gloam
