#include "model/layers/mamba.h"

#include "model/layers/sequence.h"
#include "parallel/collectives.h"

namespace gloam {
namespace {

// transformers writes infinity as {"__float__": "Infinity"}.
std::pair<double, double> read_step_limits(const Config& config) {
  if (!config.has("time_step_limit")) return {0, INFINITY};
  const Json& limits = config.value("time_step_limit");
  config.check(limits.is_array() && limits.size() == 2 && limits[0].is_number() &&
                   (limits[1].is_number() || limits[1] == Json{{"__float__", "Infinity"}}),
               "time_step_limit must list two numbers.");
  return {limits[0].get<double>(), limits[1].is_number() ? limits[1].get<double>() : INFINITY};
}

}  // namespace

Mamba::Mamba(const Scope& scope, const Config& config, double norm_epsilon)
    : Block(scope),
      tensor_(&scope.mesh().tensor),
      heads_(config.size("mamba_n_heads")),
      channels_(config.size("mamba_expand", 2) * config.size("hidden_size")),
      head_width_(channels_ / heads_),
      groups_(config.size("mamba_n_groups", 1)),
      state_width_(config.size("mamba_d_state")),
      norm_epsilon_(norm_epsilon),
      step_limits_(read_step_limits(config)) {
  config.check(channels_ % heads_ == 0 && heads_ % groups_ == 0, "mamba_n_heads ", heads_, " must divide the ",
               channels_, " channels, and be a multiple of mamba_n_groups ", groups_, ".");
  if (config.value("mamba_d_head") != "auto") config.expect("mamba_d_head", head_width_);
  const bool bias = config.flag("mamba_proj_bias", false);
  const int64_t hidden = config.size("hidden_size");
  const int64_t convolved = channels_ + 2 * groups_ * state_width_;
  const int64_t taps = config.size("mamba_d_conv", 4);
  input_ = &scope.projection("in_proj", channels_ + convolved + heads_, hidden, {}, bias);
  filter_ = &scope.parameter("conv1d.weight", {convolved, 1, taps}, {Initial::kUniform, 1 / std::sqrt(taps)});
  if (config.flag("mamba_conv_bias", true)) {
    filter_bias_ = &scope.parameter("conv1d.bias", {convolved}, {Initial::kConstant, 0});
  }
  const double half_range = std::log(heads_) / 2;  // rates from 1 to the number of heads
  step_bias_ = &scope.parameter("dt_bias", {heads_}, {Initial::kConstant, 1}, Split::rows());
  log_rates_ = &scope.parameter("A_log", {heads_}, {Initial::kUniform, half_range, half_range}, Split::rows());
  skip_ = &scope.parameter("D", {heads_}, {Initial::kConstant, 1}, Split::rows());
  norm_weight_ = &scope.parameter("norm.weight", {channels_}, {Initial::kConstant, 1}, Split::rows(head_width_));
  output_ = &scope.projection("out_proj", hidden, channels_, Split::columns(head_width_), bias);
}

Tensor Mamba::convolve(const Tensor& x, Range channels, const MicroBatch& micro_batch, const void* owner) const {
  return convolve_samples(backend(), x, rows_of(filter_->working.values, channels),
                          filter_bias_ != nullptr ? rows_of(filter_bias_->working.values, channels) : Tensor(),
                          micro_batch, owner);
}

// The norm spans all heads, and so all tensor-parallel ranks.
Tensor Mamba::normalise(const Tensor& x) const {
  if (tensor_->alone()) return ops::rms_norm(backend(), x, norm_weight_->working.values, norm_epsilon_);
  const Tensor squares = collectives::all_reduce(x.square().sum(1, /*keepdim=*/true), *tensor_);
  return x * (squares / channels_ + norm_epsilon_).rsqrt() * norm_weight_->working.values;
}

State Mamba::forward(const State& input, const MicroBatch& micro_batch, Choices& /*choices*/) const {
  const Tensor mixed =
      micro_batch.mix({micro_batch.layout.to_tensor_parallel(input.hidden)},
                      [this, &micro_batch](const Tensors& inputs) { return recur(inputs[0], micro_batch); });
  return {micro_batch.layout.from_tensor_parallel(mixed), input.selection};
}

Tensor Mamba::recur(const Tensor& x, const MicroBatch& micro_batch) const {
  const Range heads = tensor_->share(heads_);
  const Range own = heads.scaled(head_width_);
  const Range shared{channels_, channels_ + 2 * groups_ * state_width_};  // among the convolution's channels
  const Tensors parts = input_->apply_ranges(
      x, {own, own.shifted(channels_), shared.shifted(channels_), heads.shifted(channels_ + shared.end)});

  const Tensor values = convolve(parts[1], own, micro_batch, filter_).unflatten(1, {-1, head_width_});
  Tensor keys_and_queries = convolve(parts[2], shared, micro_batch, input_).unflatten(1, {2, groups_, state_width_});
  if (groups_ > 1 && !tensor_->alone()) {  // a rank's heads may start in the middle of a group
    const Tensor own_heads = at::arange(heads.begin, heads.end, x.options().dtype(at::kLong));
    keys_and_queries = keys_and_queries.index_select(2, own_heads.floor_divide(heads_ / groups_));
  }
  const Tensor steps = at::softplus(parts[3].to(at::kFloat) + step_bias_->working.values)
                           .clamp(step_limits_.first, step_limits_.second)
                           .unsqueeze(2);
  const Tensor rates = log_rates_->working.to_float32().exp().unsqueeze(1);
  const Tensors shared_parts = keys_and_queries.unbind(1);
  const Tensor mixed =
      recur_samples(backend(), {shared_parts[1], shared_parts[0], values * steps, steps * -rates}, micro_batch, this) +
      values * skip_->working.to_float32().unsqueeze(1);
  const Tensor gated = normalise(ops::swiglu(backend(), parts[0].to(at::kFloat), mixed.flatten(1)));
  return output_->apply(gated.to(x.scalar_type()));
}

Footprint Mamba::footprint(const MicroBatchShape& micro_batch) const {
  return {.kept = micro_batch.bytes_of(3 * channels_ + output_->kept_input()) + float_bytes(3 * channels_),
          .kept_whole = micro_batch.bytes_of(input_->kept_input()),
          .passing = float_bytes(3 * channels_ + 2 * heads_ * state_width_),
          .summed = micro_batch.bytes_of(2 * output_->outer()),
          .state = float_bytes(channels_ * state_width_),
          .arithmetic = {.recurrence = static_cast<double>(2 * channels_ * state_width_)}};
}

}  // namespace gloam
