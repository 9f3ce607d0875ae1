#include "model/layers/delta_net.h"

#include "model/layers/sequence.h"

namespace gloam {

DeltaNet::DeltaNet(const Scope& scope, const Config& config, double norm_epsilon)
    : Block(scope),
      key_heads_(config.size("linear_num_key_heads", 16)),
      heads_(config.size("linear_num_value_heads", 32)),
      key_width_(config.size("linear_key_head_dim", 128)),
      value_width_(config.size("linear_value_head_dim", 128)),
      output_norm_(scope.child("norm"), value_width_, norm_epsilon) {
  config.check(heads_ % key_heads_ == 0, "linear_num_key_heads ", key_heads_,
               " does not divide linear_num_value_heads ", heads_, ".");
  const int64_t hidden = config.size("hidden_size");
  const int64_t taps = config.size("linear_conv_kernel_dim", 4);
  const int64_t group = heads_ / key_heads_;
  const int64_t keys = key_heads_ * key_width_;
  const int64_t values = heads_ * value_width_;
  const Range own = scope.mesh().tensor.share(key_heads_);
  own_channels_ = {own.scaled(key_width_), own.scaled(key_width_).shifted(keys),
                   own.scaled(group * value_width_).shifted(2 * keys)};
  input_ = &scope.projection("in_proj_qkv", 2 * keys + values, hidden);
  filter_ = &scope.parameter("conv1d.weight", {2 * keys + values, 1, taps}, {Initial::kUniform, 1 / std::sqrt(taps)});
  gate_ = &scope.projection("in_proj_z", values, hidden, Split::rows(group * value_width_));
  beta_ = &scope.projection("in_proj_b", heads_, hidden, Split::rows(group));
  step_ = &scope.projection("in_proj_a", heads_, hidden, Split::rows(group));
  // Time steps from 0.001 to 0.1, and rates from 1 to 16.
  step_bias_ = &scope.parameter("dt_bias", {heads_}, {Initial::kUniform, 2.3, -4.6}, Split::rows(group));
  log_rates_ = &scope.parameter("A_log", {heads_}, {Initial::kUniform, 1.4, 1.4}, Split::rows(group));
  output_ = &scope.projection("out_proj", hidden, values, Split::columns(group * value_width_));
}

State DeltaNet::forward(const State& input, const MicroBatch& micro_batch, Choices& /*choices*/) const {
  const Tensor mixed =
      micro_batch.mix({micro_batch.layout.to_tensor_parallel(input.hidden)},
                      [this, &micro_batch](const Tensors& inputs) { return recur(inputs[0], micro_batch); });
  return {micro_batch.layout.from_tensor_parallel(mixed), input.selection};
}

Tensor DeltaNet::recur(const Tensor& x, const MicroBatch& micro_batch) const {
  Tensors parts = input_->apply_ranges(x, own_channels_);
  for (size_t index = 0; index < parts.size(); ++index) {
    const Range& channels = own_channels_[index];
    parts[index] = convolve_samples(backend(), parts[index], rows_of(filter_->working.values, channels), {},
                                    micro_batch, &channels)
                       .unflatten(1, {-1, index < 2 ? key_width_ : value_width_});
  }
  const Tensor steps = at::softplus(step_->apply(x, at::kFloat) + step_bias_->working.values);
  const Tensor mixed =
      recur_samples(backend(),
                    {unit_heads(backend(), parts[0], 1 / std::sqrt(key_width_)), unit_heads(backend(), parts[1], 1),
                     parts[2], (steps * -log_rates_->working.to_float32().exp()).unsqueeze(2),
                     beta_->apply(x, at::kFloat).sigmoid().unsqueeze(2)},
                    micro_batch, this);
  const Tensor gate = gate_->apply(x, at::kFloat);
  const Tensor gated = ops::swiglu(backend(), gate, output_norm_(mixed.flatten(0, 1)).view(gate.sizes()));
  return output_->apply(gated.to(x.scalar_type()));
}

Footprint DeltaNet::footprint(const MicroBatchShape& micro_batch) const {
  const int64_t keys = key_heads_ * key_width_;
  const int64_t values = heads_ * value_width_;
  return {.kept = micro_batch.bytes_of(6 * keys + 2 * values + output_->kept_input()) + float_bytes(3 * values),
          .kept_whole = micro_batch.bytes_of(input_->kept_input()),
          .passing = float_bytes(values + 3 * heads_ * key_width_),
          .summed = micro_batch.bytes_of(2 * output_->outer()),
          .state = float_bytes(values * key_width_),
          .arithmetic = {.recurrence = static_cast<double>(3 * values * key_width_)}};
}

}  // namespace gloam
