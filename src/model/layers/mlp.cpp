#include "model/layers/mlp.h"

namespace gloam {
namespace {

Footprint gated_footprint(const MicroBatchShape& micro_batch, int64_t hidden, int64_t width, const Projection& gate,
                          const Projection& down) {
  return {.kept = micro_batch.bytes_of(2 * width + down.kept_input()),
          .kept_whole = micro_batch.bytes_of(gate.kept_input()),
          .passing = micro_batch.bytes_of(3 * width - down.kept_input()),
          .summed = micro_batch.bytes_of(2 * hidden)};
}

}  // namespace

Mlp::Mlp(const Scope& scope, const MlpShape& shape)
    : Block(scope),
      shape_(shape),
      gate_(&scope.projection("gate_proj", shape.width, shape.hidden, Split::rows(), shape.bias)),
      up_(&scope.projection("up_proj", shape.width, shape.hidden, Split::rows(), shape.bias)),
      down_(&scope.projection("down_proj", shape.hidden, shape.width, Split::columns(), shape.bias)) {}

State Mlp::forward(const State& input, const MicroBatch& micro_batch, Choices& /*choices*/) const {
  const auto gating = [&](const Tensors& halves) {
    return ops::swiglu(backend(), halves[0], halves[1], {}, shape_.swiglu_limit);
  };
  const Tensor gated =
      gating(Projection::apply_together({gate_, up_}, micro_batch.layout.to_tensor_parallel(input.hidden)));
  return {micro_batch.layout.from_tensor_parallel(down_->apply(gated)), input.selection};
}

Footprint Mlp::footprint(const MicroBatchShape& micro_batch) const {
  return gated_footprint(micro_batch, shape_.hidden, shape_.width, *gate_, *down_);
}

StackedMlp::StackedMlp(const Scope& scope, int64_t hidden, int64_t width)
    : Block(scope),
      hidden_(hidden),
      width_(width),
      own_channels_(scope.mesh().tensor.share(width)),
      gate_and_up_(&scope.projection("input_linear", 2 * width, hidden)),
      down_(&scope.projection("output_linear", hidden, width, Split::columns())) {}

State StackedMlp::forward(const State& input, const MicroBatch& micro_batch, Choices& /*choices*/) const {
  const Tensors halves = gate_and_up_->apply_ranges(micro_batch.layout.to_tensor_parallel(input.hidden),
                                                    {own_channels_, own_channels_.shifted(width_)});
  return {micro_batch.layout.from_tensor_parallel(down_->apply(ops::swiglu(backend(), halves[0], halves[1]))),
          input.selection};
}

Footprint StackedMlp::footprint(const MicroBatchShape& micro_batch) const {
  return gated_footprint(micro_batch, hidden_, width_, *gate_and_up_, *down_);
}

GatedMlp::GatedMlp(const Scope& scope, const std::string& name, const MlpShape& shape)
    : Block(scope), mlp_(scope.child(name), shape), gate_(&scope.projection(name + "_gate", 1, shape.hidden)) {}

State GatedMlp::forward(const State& input, const MicroBatch& micro_batch, Choices& choices) const {
  const Tensor gates = gate_->apply(input.hidden, at::kFloat).sigmoid().to(input.hidden.scalar_type());
  return {mlp_.forward(input, micro_batch, choices).hidden * gates, input.selection};
}

Footprint GatedMlp::footprint(const MicroBatchShape& micro_batch) const {
  Footprint sum = mlp_.footprint(micro_batch);
  sum.kept += micro_batch.bytes_of(gate_->inner());
  return sum;
}

}  // namespace gloam
