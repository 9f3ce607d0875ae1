#include "train/pass_size.h"

#include "device/gpu.h"
#include "kernels/cpu/multiply.h"

namespace gloam {
namespace {

constexpr int64_t kMostTokens = 4096;

bool has_experts(const Model& model) {
  for (int64_t layer = 0; layer < model.layers(); ++layer) {
    if (model.layer(layer).mlp().router() != nullptr) return true;
  }
  return false;
}

}  // namespace

int64_t pass_tokens(const ExecutionSettings& settings, const Model& model, int64_t context_ranks, bool on_gpu) {
  if (settings.pass_tokens) return *settings.pass_tokens;
  // A CPU's products gain nothing from more rows than one task takes. GPUs and experts need more.
  return on_gpu || has_experts(model) ? kMostTokens : std::min(kMostTokens, kernels::kMostTaskRows * context_ranks);
}

int64_t pass_tokens(const ExecutionSettings& settings, const Model& model) {
  return pass_tokens(settings, model, model.mesh().context.size(), gpu() != nullptr);
}

}  // namespace gloam
