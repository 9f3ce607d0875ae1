#include "model/mlp.h"

namespace gloam {

Mlp::Mlp(const Scope& scope, const MlpShape& shape)
    : shape_(shape),
      gate_(&scope.projection("gate_proj", shape.width, shape.hidden, Split::rows(), shape.bias)),
      up_(&scope.projection("up_proj", shape.width, shape.hidden, Split::rows(), shape.bias)),
      down_(&scope.projection("down_proj", shape.hidden, shape.width, Split::columns(), shape.bias)) {}

State Mlp::forward(const State& input, const Pass& pass, Choices& /*choices*/) const {
  const Tensor x = pass.layout.enter(input.hidden);
  const Tensor gated = ops::swiglu(gate_->apply(x), up_->apply(x), {}, shape_.swiglu_limit);
  return {pass.layout.leave(down_->apply(gated)), input.selection};
}

StackedMlp::StackedMlp(const Scope& scope, int64_t hidden, int64_t width)
    : width_(width),
      own_channels_(scope.mesh().tensor.share(width)),
      gate_and_up_(&scope.projection("input_linear", 2 * width, hidden)),
      down_(&scope.projection("output_linear", hidden, width, Split::columns())) {}

State StackedMlp::forward(const State& input, const Pass& pass, Choices& /*choices*/) const {
  const Tensors halves =
      gate_and_up_->apply_rows(pass.layout.enter(input.hidden), {own_channels_, own_channels_.shifted(width_)});
  return {pass.layout.leave(down_->apply(ops::swiglu(halves[0], halves[1]))), input.selection};
}

}  // namespace gloam
