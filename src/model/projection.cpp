#include "model/projection.h"

#include <numeric>

#include "base/random.h"
#include "formats/peft.h"
#include "ops/linear.h"
#include "parallel/differentiable.h"

namespace gloam {

Projection::Projection(Scope scope, Split split, Parameter& weight, Parameter* bias)
    : scope_(std::move(scope)), split_(split), weight_(&weight), bias_(bias) {
  weight_->is_layer_matrix = true;
}

void Projection::close_to_adapters() {
  closed_ = true;
  weight_->is_layer_matrix = false;
}

void Projection::mark_as_head() {
  is_head_ = true;
  weight_->is_layer_matrix = false;
}

ops::Weight Projection::weight() const {
  if (a_ == nullptr) return {weight_->working};
  const Tensor& a = a_->working.values;
  return {weight_->working, a_->unit_columns ? with_unit_columns(a) : a, b_->working.values, scale()};
}

void Projection::mark_as_scaling_logits() {
  weight_->scales_logits = true;
  if (bias_ != nullptr) bias_->scales_logits = true;
}

void Projection::scale_outputs(const Tensor& factors) const {
  for (const Parameter* parameter : {weight_, bias_}) {
    if (parameter == nullptr || !parameter->placement.held) continue;
    require(parameter->trainable && !adapted(), parameter->name, " cannot be scaled, since it does not train.");
    const Tensor& shard = parameter->shard;
    const Tensor own = rows_of(factors, parameter->placement.shard().ranges[0]).to(shard.options());
    shard.mul_(shard.dim() == 2 ? own.unsqueeze(1) : own);
  }
}

Tensor Projection::apply(const Tensor& x, std::optional<at::ScalarType> type) const {
  return apply_rows(x, {0, weight_->working.shape()[0]}, type);
}

Tensor Projection::apply_rows(const Tensor& x, Range rows, std::optional<at::ScalarType> type) const {
  // Of the partial sums, only one takes the bias.
  const bool adds_bias = bias_ != nullptr && (split_.dimension != 1 || scope_.mesh().tensor.rank() == 0);
  if (!adds_bias && !drops()) return ops::linear(scope_.backend(), x, weight(), type, rows);
  const Tensor sum =
      drops() ? apply_with_dropout(x, rows) : ops::linear(scope_.backend(), x, weight(), at::kFloat, rows);
  return (adds_bias ? sum + rows_of(bias_->working.values, rows) : sum).to(type.value_or(x.scalar_type()));
}

// As in PEFT, only the adapter's input is dropped. The backward pass draws the mask again.
Tensor Projection::apply_with_dropout(const Tensor& x, Range rows) const {
  const ops::Backend backend = scope_.backend();
  const ops::Weight whole = weight();
  std::vector<int64_t> channels(x.size(1));
  std::iota(channels.begin(), channels.end(), weight_->placement.slice.ranges[1].begin);  // NOLINT(*-use-ranges): C++23
  const auto through_a = [backend, rate = dropout_, of_tokens = scope_.dropout_tokens().of_input(x),
                          of_channels = dropout_seeds(derive(0, name()), channels)](const Tensors& inputs) {
    return ops::linear(backend, dropped(inputs[0], rate, of_tokens, of_channels), {inputs[1]}, at::kFloat);
  };
  const Tensor low_rank = recomputed({x, whole.a}, through_a) * (whole.scale / (1 - dropout_));
  return ops::linear(backend, x, {whole.base}, at::kFloat, rows) +
         ops::linear(backend, low_rank, {whole.b}, at::kFloat, rows);
}

void Projection::set_dropout(double rate) {
  const auto refuse_if = [&](bool refused, const char* reason) {
    require<UsageError>(!refused || rate == 0, name(), " cannot take a LoRA dropout of ", rate, ": ", reason,
                        ". Pass --lora-dropout 0, or train an adapter without that module.");
  };
  refuse_if(is_absorbed_,
            "absorbed attention applies it to the queries, and never sees the input that is to be dropped");
  refuse_if(is_routed(), "as in PEFT, routed experts have none");
  refuse_if(is_head_, "the head is fused with the loss");
  dropout_ = rate;
}

Tensors Projection::apply_ranges(const Tensor& x, const std::vector<Range>& ranges) const {
  Shape sizes;
  sizes.reserve(ranges.size());
  for (const Range rows : ranges) sizes.push_back(rows.size());
  if (c10::sum_integers(sizes) == weight_->shape[0]) return apply(x).split_with_sizes(sizes, 1);
  Tensors outputs;
  outputs.reserve(ranges.size());
  for (const Range rows : ranges) outputs.push_back(apply_rows(x, rows));
  return outputs;
}

Tensor Projection::absorb(const Tensor& x, Range rows) const {
  return ops::absorb(scope_.backend(), x, weight(), rows);
}

Tensor Projection::expand(const Tensor& x, Range rows) const {
  return ops::expand(scope_.backend(), x, weight(), rows);
}

Tensors Projection::apply_together(const std::vector<const Projection*>& projections, const Tensor& x,
                                   std::optional<Range> rows) {
  std::vector<ops::Weight> weights;
  for (const Projection* projection : projections) {
    if (projection->bias_ == nullptr && !projection->drops()) weights.push_back(projection->weight());
  }
  if (weights.size() == projections.size()) {
    return ops::linear_together(projections.front()->scope_.backend(), x, weights, rows);
  }
  Tensors outputs;
  for (const Projection* projection : projections) {
    outputs.push_back(rows ? projection->apply_rows(x, *rows) : projection->apply(x));
  }
  return outputs;
}

ops::HeadLoss Projection::loss(const Tensor& x, const ops::HeadTargets& targets) const {
  return ops::head_loss(scope_.backend(), x, weight(), targets,
                        {weight_->placement.slice.ranges[0].begin, scope_.mesh().tensor});
}

Tensor Projection::logits(const Tensor& x) const {
  Tensor own = apply(x, at::kFloat);
  const Group& tensor = scope_.mesh().tensor;
  if (tensor.alone()) return own;
  Counts counts = even_counts(outer(), tensor.size());
  for (int64_t& count : counts) count *= x.size(0);
  Tensors parts = tensor.all_gather(own.flatten(), counts).split_with_sizes(counts);
  for (Tensor& part : parts) part = part.view({x.size(0), -1});
  return at::cat(parts, 1);
}

// The factor on the split side is split like the weight, and the other is whole on every rank.
void Projection::add_adapter(int64_t rank, double scale) {
  const Scope factors = scope_.renamed("").with_role(Role::kAdapter);
  const int64_t outer = weight_->shape[0];
  const int64_t inner = weight_->shape[1];
  Parameter& a = factors.parameter(factor_name(name(), 'A'), {rank, inner}, {Initial::kUniform, 1 / std::sqrt(inner)},
                                   split_.dimension == 1 ? split_ : Split{});
  Parameter& b = factors.parameter(factor_name(name(), 'B'), {outer, rank}, {Initial::kConstant, 0},
                                   split_.dimension == 0 ? split_ : Split{});
  a.factor = LoraFactor::kA;
  b.factor = LoraFactor::kB;
  a.partner = &b;
  if (is_routed()) {
    a.bank = factor_name(scope_.bank_path(), 'A');
    b.bank = factor_name(scope_.bank_path(), 'B');
  }
  b.bands = weight_->bands;
  a.is_layer_matrix = b.is_layer_matrix = true;
  a_ = &a;
  b_ = &b;
  scale_ = scale;
}

}  // namespace gloam
