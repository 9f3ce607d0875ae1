#include "model/layers/delta_attention.h"

#include "model/layers/sequence.h"

namespace gloam {

DeltaAttention::DeltaAttention(const Scope& scope, const DeltaShape& shape)
    : Block(scope),
      shape_(shape),
      own_heads_(scope.mesh().tensor.share(shape.heads).size()),
      output_norm_(scope.child("o_norm"), shape.width, shape.norm_epsilon) {
  const int64_t channels = shape.heads * shape.width;
  const Split by_head = Split::rows(shape.width);
  const Initial filter{Initial::kUniform, 1 / std::sqrt(shape.taps)};
  for (size_t index = 0; index < branches_.size(); ++index) {
    const char letter = std::string_view("qkv").at(index);
    branches_.at(index) = {
        &scope.projection(concat(letter, "_proj"), channels, shape.hidden, by_head),
        &scope.parameter(concat(letter, "_conv1d.weight"), {channels, 1, shape.taps}, filter, by_head)};
  }
  // transformers moves the forget gate's tensors into a module of their own as it loads them, and PEFT names them so.
  const auto forget_projection = [&](const char* name, int64_t outer, int64_t inner, Split split) {
    return &scope.child("forget_gate").projection(name, scope.child(name).matrix(outer, inner, split), split);
  };
  forget_down_ = forget_projection("f_a_proj", shape.width, shape.hidden, {});
  forget_up_ = forget_projection("f_b_proj", channels, shape.width, by_head);
  // Time steps from 0.001 to 0.1, and without a bound rates from 1 to 16.
  forget_bias_ = &scope.parameter("dt_bias", {channels}, {Initial::kUniform, 2.3, -4.6}, by_head);
  log_rates_ = &scope.parameter(
      "A_log", {shape.heads},
      shape.least_log_decay ? Initial{Initial::kConstant, 0} : Initial{Initial::kUniform, 1.4, 1.4}, Split::rows());
  beta_ = &scope.projection("b_proj", shape.heads, shape.hidden, Split::rows());
  gate_down_ = &scope.projection("g_a_proj", shape.width, shape.hidden);
  gate_up_ = &scope.projection("g_b_proj", channels, shape.width, by_head);
  output_ = &scope.projection("o_proj", shape.hidden, channels, Split::columns(shape.width));
}

Tensor DeltaAttention::log_decays(const Tensor& x, Range heads) const {
  const Range channels = heads.scaled(shape_.width);
  const Tensor gate = forget_up_->apply_rows(forget_down_->apply(x), channels, at::kFloat);
  const Tensor offsets = rows_of(forget_bias_->working.to_float32(), channels);
  const Tensor rates = rows_of(log_rates_->working.to_float32(), heads).exp().repeat_interleave(shape_.width);
  const Tensor decays = shape_.least_log_decay
                            ? ops::gate(backend(), {gate, offsets, rates, *shape_.least_log_decay}, at::kFloat)
                            : at::softplus(gate + offsets) * -rates;
  return decays.unflatten(1, {-1, shape_.width});
}

Tensor DeltaAttention::gated_heads(const Tensor& x, Range heads, const MicroBatch& micro_batch) const {
  const Range channels = heads.scaled(shape_.width);
  Tensors parts = Projection::apply_together(
      {branches_[0].projection, branches_[1].projection, branches_[2].projection}, x, channels);
  for (size_t index = 0; index < parts.size(); ++index) {
    const Parameter* filter = branches_.at(index).filter;
    parts[index] =
        convolve_samples(backend(), parts[index], rows_of(filter->working.values, channels), {}, micro_batch, filter)
            .unflatten(1, {-1, shape_.width});
  }
  const Tensor mixed =
      recur_samples(backend(),
                    {unit_heads(backend(), parts[0], 1 / std::sqrt(shape_.width)), unit_heads(backend(), parts[1], 1),
                     parts[2], log_decays(x, heads), beta_->apply_rows(x, heads, at::kFloat).sigmoid().unsqueeze(2)},
                    micro_batch, this);
  const Tensor gate = gate_up_->apply_rows(gate_down_->apply(x), channels, at::kFloat);
  return ops::gate(backend(), {.x = gate, .values = output_norm_(mixed.flatten(0, 1)).view(gate.sizes())},
                   x.scalar_type());
}

State DeltaAttention::forward(const State& input, const MicroBatch& micro_batch, Choices& /*choices*/) const {
  const auto of_heads = [this, &micro_batch](const Tensors& inputs, Range heads) {
    return gated_heads(inputs[0], heads, micro_batch);
  };
  const Tensor gated =
      micro_batch.mix_in_parts({micro_batch.layout.to_tensor_parallel(input.hidden)}, 1, own_heads_, of_heads);
  return {micro_batch.layout.from_tensor_parallel(output_->apply(gated)), input.selection};
}

Footprint DeltaAttention::footprint(const MicroBatchShape& micro_batch) const {
  const int64_t channels = shape_.heads * shape_.width;
  return {.kept = micro_batch.bytes_of(8 * channels + output_->kept_input()) + float_bytes(5 * channels),
          .kept_whole = micro_batch.bytes_of(gate_down_->kept_input()),
          .passing = float_bytes(3 * channels),
          .summed = micro_batch.bytes_of(2 * shape_.hidden),
          .state = float_bytes(channels * shape_.width),
          .arithmetic = {.recurrence = static_cast<double>(3 * channels * shape_.width)},
          .nesting = {micro_batch.bytes_of(output_->kept_input()), 1.0 / kNestedParts}};
}

}  // namespace gloam
