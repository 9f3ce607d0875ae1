#include "model/mlp.h"

namespace gloam {

Mlp::Mlp(const Scope& scope, int64_t hidden, int64_t width, bool bias)
    : width_(width),
      gate_(&scope.projection("gate_proj", width, hidden, Split::rows(), bias)),
      up_(&scope.projection("up_proj", width, hidden, Split::rows(), bias)),
      down_(&scope.projection("down_proj", hidden, width, Split::columns(), bias)) {}

State Mlp::forward(const State& input, const Pass& pass, Choices& /*choices*/) const {
  const Tensor x = pass.layout.enter(input.hidden);
  return {pass.layout.leave(down_->apply(ops::swiglu(gate_->apply(x), up_->apply(x)))), input.selection};
}

}  // namespace gloam
