#include "train/pass_size.h"

#include "device/gpu.h"

namespace gloam {
namespace {

// A CPU's products pack a weight anew after so many rows, so more gain nothing. GPUs and experts need more.
constexpr int64_t kDenseCpuRows = 1536;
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
  return on_gpu || has_experts(model) ? kMostTokens : std::min(kMostTokens, kDenseCpuRows * context_ranks);
}

int64_t pass_tokens(const ExecutionSettings& settings, const Model& model) {
  return pass_tokens(settings, model, model.mesh().context.size(), gpu() != nullptr);
}

}  // namespace gloam
