#include "model/layers/grouped_attention.h"

#include "ops/gpu/attention.h"

namespace gloam {

AttentionStyle AttentionStyle::of(const Config& config) {
  const int64_t width = config.size("head_dim", config.size("hidden_size") / config.size("num_attention_heads"));
  const bool bias = config.flag("attention_bias", false);
  return {width, 1 / std::sqrt(width), bias, bias};
}

GroupedAttention::GroupedAttention(const Scope& scope, const Config& config, const AttentionStyle& style)
    : Block(scope),
      heads_(config.size("num_attention_heads")),
      key_heads_(config.size("num_key_value_heads", heads_)),
      own_heads_(scope.mesh().tensor.share(key_heads_).scaled(heads_ / key_heads_)),
      width_(style.head_width),
      scale_(style.scale),
      gated_(style.gated) {
  config.check(heads_ % key_heads_ == 0, "num_key_value_heads ", key_heads_, " does not divide num_attention_heads ",
               heads_, ".");
  const int64_t hidden = config.size("hidden_size");
  const int64_t group_width = heads_ / key_heads_ * width_;
  const bool bias = style.input_bias;
  const int64_t parts = gated_ ? 2 : 1;
  key_ = &scope.projection("k_proj", key_heads_ * width_, hidden, Split::rows(width_), bias);
  value_ = &scope.projection("v_proj", key_heads_ * width_, hidden, Split::rows(width_), bias);
  query_ = &scope.projection("q_proj", parts * heads_ * width_, hidden, Split::rows(parts * group_width), bias);
  output_ = &scope.projection("o_proj", hidden, heads_ * width_, Split::columns(group_width), style.output_bias);
  if (style.norms) {
    query_norm_.emplace(scope.child("q_norm"), width_, style.norms->epsilon, style.norms->gain);
    key_norm_.emplace(scope.child("k_norm"), width_, style.norms->epsilon, style.norms->gain);
  } else if (!gated_) {
    query_->mark_as_scaling_logits();
  }
}

State GroupedAttention::forward(const State& input, const MicroBatch& micro_batch, Choices& choices) const {
  const Tensor peaks = micro_batch.new_peaks(own_heads_.size());
  const Tensor mixed = micro_batch.mix({micro_batch.layout.to_tensor_parallel(input.hidden)},
                                       [this, peaks, &micro_batch, memo = choices.memo.get()](const Tensors& inputs) {
                                         return attend(inputs[0], peaks, micro_batch, memo);
                                       });
  return {.hidden = micro_batch.layout.from_tensor_parallel(mixed), .selection = input.selection, .side = {peaks}};
}

Tensor GroupedAttention::attend(const Tensor& x, const Tensor& peaks, const MicroBatch& micro_batch,
                                ops::Memo* memo) const {
  Tensors heads = Projection::apply_together({query_, key_, value_}, x);
  for (Tensor& part : heads) part = part.unflatten(1, {-1, width_});
  const Tensors queries_and_gates = gated_ ? heads[0].unflatten(1, {-1, 2}).unbind(2) : Tensors{heads[0]};
  const auto with_rope = [&](const Tensor& part, const std::optional<RmsNorm>& norm) {
    const Tensor normalised = norm ? (*norm)(part.flatten(0, 1)).view(part.sizes()) : part;
    return ops::rope(backend(), normalised, micro_batch.angles, 0, ops::Pairing::kHalves);
  };
  const Tensor q = with_rope(queries_and_gates[0], query_norm_);
  const Tensor k = micro_batch.all_keys(key_, with_rope(heads[1], key_norm_));
  const Tensor v = micro_batch.all_keys(value_, heads[2]);
  const ops::Visibility visibility{.runs = micro_batch.layout.runs(), .decoding = micro_batch.decodes()};
  const Tensor mixed = ops::flash_attention(backend(), q, k, v, visibility, scale_, peaks, {memo}).flatten(1);
  if (!gated_) return output_->apply(mixed);
  return output_->apply(ops::gate(backend(), {.x = queries_and_gates[1].flatten(1), .values = mixed}, x.scalar_type()));
}

// The keys are shared, so the queries take it all.
void GroupedAttention::scale_logits(const Tensor& factors, double /*query_share*/) const {
  query_->scale_outputs(factors.repeat_interleave(width_));
}

Footprint GroupedAttention::footprint(const MicroBatchShape& micro_batch) const {
  const double all_heads = micro_batch.bytes_of(2 * (heads_ + key_heads_) * width_);
  const Footprint::Arithmetic arithmetic{.attention = static_cast<double>(heads_ * width_ * micro_batch.length)};
  const int64_t extra_heads = (query_norm_ ? heads_ + key_heads_ : 0) + (gated_ ? 3 * heads_ : 0);
  const bool memoises = !micro_batch.gpu || ops::has_flash_kernels(width_, width_);
  return {.kept = all_heads + micro_batch.bytes_of(extra_heads * width_),
          .kept_whole = micro_batch.bytes_of(query_->kept_input()),
          .passing = 2 * all_heads,
          .summed = micro_batch.bytes_of(2 * output_->outer()),
          .keys = micro_batch.bytes_of(2 * key_heads_ * width_),
          .arithmetic = arithmetic,
          .scratch = ops::flash_backward_bytes(micro_batch.length, width_),
          .memo = memoises ? Footprint::Memo{micro_batch.bytes_of(heads_ * width_), arithmetic} : Footprint::Memo()};
}

}  // namespace gloam
