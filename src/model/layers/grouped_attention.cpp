#include "model/layers/grouped_attention.h"

#include "ops/gpu/attention.h"

namespace gloam {

GroupedAttention::GroupedAttention(const Scope& scope, const Config& config, int64_t head_width, double scale)
    : heads_(config.size("num_attention_heads")),
      key_heads_(config.size("num_key_value_heads", heads_)),
      own_heads_(scope.mesh().tensor.share(key_heads_).scaled(heads_ / key_heads_)),
      width_(head_width),
      scale_(scale) {
  config.check(heads_ % key_heads_ == 0, "num_key_value_heads ", key_heads_, " does not divide num_attention_heads ",
               heads_, ".");
  const int64_t hidden = config.size("hidden_size");
  const int64_t group_width = heads_ / key_heads_ * width_;
  const bool bias = config.flag("attention_bias", false);
  key_ = &scope.projection("k_proj", key_heads_ * width_, hidden, Split::rows(width_), bias);
  value_ = &scope.projection("v_proj", key_heads_ * width_, hidden, Split::rows(width_), bias);
  query_ = &scope.projection("q_proj", heads_ * width_, hidden, Split::rows(group_width), bias);
  output_ = &scope.projection("o_proj", hidden, heads_ * width_, Split::columns(group_width), bias);
}

State GroupedAttention::forward(const State& input, const Pass& pass, Choices& /*choices*/) const {
  const Tensor peaks = pass.new_peaks(own_heads_.size());
  const Tensor mixed = pass.mix({pass.layout.enter(input.hidden)},
                                [this, peaks, &pass](const Tensors& inputs) { return attend(inputs[0], peaks, pass); });
  return {.hidden = pass.layout.leave(mixed), .selection = input.selection, .side = {peaks}};
}

Tensor GroupedAttention::attend(const Tensor& x, const Tensor& peaks, const Pass& pass) const {
  Tensors heads = Projection::apply_together({query_, key_, value_}, x);
  for (Tensor& part : heads) part = part.unflatten(1, {-1, width_});
  const auto turned = [&](const Tensor& part) { return ops::rotate(part, pass.angles, 0, ops::Pairing::kHalves); };
  const Tensor q = turned(heads[0]);
  const Tensor k = pass.all_keys(key_, turned(heads[1]));
  const Tensor v = pass.all_keys(value_, heads[2]);
  return output_->apply(ops::flash_attention(q, k, v, {pass.layout.runs()}, scale_, peaks, {pass.memo}).flatten(1));
}

// The keys are shared, so the queries take it all.
void GroupedAttention::scale_logits(const Tensor& factors, double /*query_share*/) const {
  query_->scale_outputs(factors.repeat_interleave(width_));
}

Footprint GroupedAttention::footprint(const PassShape& pass) const {
  const double all_heads = pass.bytes_of(2 * (heads_ + key_heads_) * width_);
  const auto multiply_adds = static_cast<double>(heads_ * width_ * pass.length);
  return {.kept = all_heads,
          .entered = pass.bytes_of(query_->kept_input()),
          .passing = 2 * all_heads,
          .summed = pass.bytes_of(2 * output_->outer()),
          .keys = pass.bytes_of(2 * key_heads_ * width_),
          .multiply_adds = multiply_adds,
          .scratch = ops::flash_backward_bytes(pass.length, width_),
          .memo = pass.gpu ? Footprint::Memo() : Footprint::Memo{pass.bytes_of(heads_ * width_), multiply_adds}};
}

}  // namespace gloam
