#include "model/layers/mlp.h"

namespace gloam {
namespace {

Footprint gated_footprint(const PassShape& pass, int64_t hidden, int64_t width, const Projection& gate,
                          const Projection& down) {
  return {.kept = pass.bytes_of(2 * width + down.kept_input()),
          .entered = pass.bytes_of(gate.kept_input()),
          .passing = pass.bytes_of(3 * width - down.kept_input()),
          .summed = pass.bytes_of(2 * hidden)};
}

}  // namespace

Mlp::Mlp(const Scope& scope, const MlpShape& shape)
    : shape_(shape),
      gate_(&scope.projection("gate_proj", shape.width, shape.hidden, Split::rows(), shape.bias)),
      up_(&scope.projection("up_proj", shape.width, shape.hidden, Split::rows(), shape.bias)),
      down_(&scope.projection("down_proj", shape.hidden, shape.width, Split::columns(), shape.bias)) {}

State Mlp::forward(const State& input, const Pass& pass, Choices& /*choices*/) const {
  const auto gating = [&](const Tensors& halves) { return ops::swiglu(halves[0], halves[1], {}, shape_.swiglu_limit); };
  const Tensor gated = gating(Projection::apply_together({gate_, up_}, pass.layout.enter(input.hidden)));
  return {pass.layout.leave(down_->apply(gated)), input.selection};
}

Footprint Mlp::footprint(const PassShape& pass) const {
  return gated_footprint(pass, shape_.hidden, shape_.width, *gate_, *down_);
}

StackedMlp::StackedMlp(const Scope& scope, int64_t hidden, int64_t width)
    : hidden_(hidden),
      width_(width),
      own_channels_(scope.mesh().tensor.share(width)),
      gate_and_up_(&scope.projection("input_linear", 2 * width, hidden)),
      down_(&scope.projection("output_linear", hidden, width, Split::columns())) {}

State StackedMlp::forward(const State& input, const Pass& pass, Choices& /*choices*/) const {
  const Tensors halves =
      gate_and_up_->apply_ranges(pass.layout.enter(input.hidden), {own_channels_, own_channels_.shifted(width_)});
  return {pass.layout.leave(down_->apply(ops::swiglu(halves[0], halves[1]))), input.selection};
}

Footprint StackedMlp::footprint(const PassShape& pass) const {
  return gated_footprint(pass, hidden_, width_, *gate_and_up_, *down_);
}

}  // namespace gloam
