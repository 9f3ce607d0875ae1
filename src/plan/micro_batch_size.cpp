#include "plan/micro_batch_size.h"

#include "kernels/cpu/matmul.h"

namespace gloam {
namespace {

constexpr int64_t kMostTokens = 4096;

bool has_experts(const Model& model) {
  for (int64_t layer = 0; layer < model.layers(); ++layer) {
    if (model.layer(layer).mlp().router() != nullptr) return true;
  }
  return false;
}

Json what_divides_a_step(const Layout& layout) {
  return {{"device", layout.gpu ? "cuda" : "cpu"},     {"ranks", layout.ranks},
          {"tensor_parallel", layout.mesh.tensor},     {"context_parallel", layout.mesh.context},
          {"pipeline_parallel", layout.mesh.pipeline}, {"expert_parallel", layout.mesh.expert}};
}

}  // namespace

int64_t micro_batch_tokens(const ExecutionSettings& settings, const Model& model, int64_t context_ranks) {
  if (settings.micro_batch_tokens) return *settings.micro_batch_tokens;
  // A CPU's matmuls gain nothing from more rows than one task takes. Experts need more.
  return has_experts(model) ? kMostTokens : std::min(kMostTokens, kernels::kMostTaskRows * context_ranks);
}

int64_t micro_batch_tokens(const ExecutionSettings& settings, const Model& model) {
  return micro_batch_tokens(settings, model, model.mesh().context.size());
}

Json record_of_micro_batch_size(const Layout& layout, const Model& model) {
  return {{"micro_batch_tokens", micro_batch_tokens(layout.execution, model, layout.mesh.context)},
          {"layout", what_divides_a_step(layout)}};
}

void keep_recorded_micro_batch_size(Layout& layout, const Json& record) {
  if (layout.execution.micro_batch_tokens || record.is_null() || record.at("layout") != what_divides_a_step(layout)) {
    return;
  }
  layout.execution.micro_batch_tokens = record.at("micro_batch_tokens").get<int64_t>();
}

}  // namespace gloam
