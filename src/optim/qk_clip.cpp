#include "optim/qk_clip.h"

namespace gloam {

int64_t clip_logits(const Model& model, const Tensor& peaks, const QkClipSettings& settings) {
  const Tensor logits = peaks.to(at::kCPU, at::kDouble);
  const Tensor over = logits.isfinite() & (logits > settings.threshold);
  const Tensor factors = at::where(over, settings.threshold / logits, 1.0);
  for (const int64_t layer : to_vector(over.any(1).nonzero())) {
    model.layer(layer).mixer().scale_logits(factors[layer], settings.query_share);
  }
  return over.sum().item<int64_t>();
}

}  // namespace gloam
