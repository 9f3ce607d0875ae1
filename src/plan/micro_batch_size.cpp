#include "plan/micro_batch_size.h"

namespace gloam {
namespace {

Json what_divides_a_step(const Layout& layout) {
  return {{"device", layout.gpu ? "cuda" : "cpu"},     {"ranks", layout.ranks},
          {"tensor_parallel", layout.mesh.tensor},     {"context_parallel", layout.mesh.context},
          {"pipeline_parallel", layout.mesh.pipeline}, {"expert_parallel", layout.mesh.expert}};
}

}  // namespace

Json record_of_micro_batch_size(const Layout& layout) {
  return {{"micro_batch_tokens", micro_batch_tokens(layout.execution)}, {"layout", what_divides_a_step(layout)}};
}

void keep_recorded_micro_batch_size(Layout& layout, const Json& record) {
  if (layout.execution.micro_batch_tokens || record.is_null() || record.at("layout") != what_divides_a_step(layout)) {
    return;
  }
  layout.execution.micro_batch_tokens = record.at("micro_batch_tokens").get<int64_t>();
}

}  // namespace gloam
