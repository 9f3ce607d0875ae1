#include "model/latent_attention.h"

#include <limits>

#include "model/rotary.h"

namespace gloam {
namespace {

constexpr int64_t kNever = std::numeric_limits<int32_t>::max();

// `rows` is ascending, so if it is as long as `x` it is all of it.
Tensor take(const Tensor& x, const std::vector<int64_t>& rows) {
  return !x.defined() || x.size(0) == std::ssize(rows) ? x : x.index_select(0, index_tensor(rows, x.device()));
}

}  // namespace

LatentAttention::LatentAttention(const Scope& scope, const Config& config, Selector selector, IndexerStyle indexer,
                                 double norm_epsilon)
    : selector_(selector),
      heads_(config.size("num_attention_heads")),
      latent_(config.size("kv_lora_rank")),
      content_(config.size("qk_nope_head_dim")),
      rotary_(config.integer("qk_rope_head_dim", 0)),
      value_(config.size("v_head_dim")),
      pairing_(config.flag("rope_interleave", true) ? ops::Pairing::kInterleaved : ops::Pairing::kHalves),
      scale_(long_context_sharpening(config) / std::sqrt(content_ + rotary_)),
      latent_norm_(scope.child("kv_a_layernorm"), latent_, norm_epsilon) {
  config.expect("num_key_value_heads", heads_);
  const int64_t hidden = config.size("hidden_size");
  const int64_t query_width = content_ + rotary_;
  const bool bias = config.flag("attention_bias", false);
  if (config.has("q_lora_rank")) {
    const int64_t query_latent = config.size("q_lora_rank");
    query_down_ = &scope.projection("q_a_proj", query_latent, hidden, {}, bias);
    query_norm_.emplace(scope.child("q_a_layernorm"), query_latent, norm_epsilon);
    query_up_ = &scope.projection("q_b_proj", heads_ * query_width, query_latent, Split::rows(query_width));
  } else {
    query_up_ = &scope.projection("q_proj", heads_ * query_width, hidden, Split::rows(query_width));
  }
  key_value_down_ = &scope.projection("kv_a_proj_with_mqa", latent_ + rotary_, hidden, {}, bias);
  key_value_up_ = &scope.projection("kv_b_proj", heads_ * (content_ + value_), latent_, Split::rows(content_ + value_));
  key_value_up_->set_bands(
      {content_ + value_, {{"key rows", {0, content_}}, {"value rows", {content_, content_ + value_}}}});
  output_ = &scope.projection("o_proj", hidden, heads_ * value_, Split::columns(value_), bias);
  if (selector == Selector::kOwnIndexer) {
    indexer_.emplace(scope.child("indexer").with_role(Role::kIndexer), config, indexer);
  }
  if (selector == Selector::kEarlierLayer) scope.carry("indexer");
}

std::string LatentAttention::kind() const {
  if (selector_ == Selector::kNone) return "dense latent attention";
  return indexer_ ? "attention with an indexer" : "attention with a shared selection";
}

State LatentAttention::forward(const State& input, const Pass& pass, Choices& choices) const {
  const TokenLayout& layout = pass.layout;
  const Tensor query_latents = query_norm_ ? (*query_norm_)(query_down_->apply(input.hidden)) : input.hidden;
  if (indexer_) indexer_->select(input.hidden, query_latents, pass, choices);
  const Tensor selection = indexer_ ? choices.selection : input.selection;

  // Only latents cross between ranks: they are a small fraction of the keys and values that they stand for.
  const Tensors compressed = key_value_down_->apply(input.hidden).split_with_sizes({latent_, rotary_}, 1);
  const Tensor unturned = layout.enter(at::cat({latent_norm_(compressed[0]), compressed[1]}, 1));
  const Tensor keys =
      pass.all_keys(this, ops::rotate(unturned.unsqueeze(1), pass.angles, latent_, pairing_).squeeze(1));
  const Tensor latents = layout.enter(query_latents);

  const AttentionPlan plan = plan_attention(layout.runs(), crossover(pass, selection));
  const auto queries = [&](const QuerySubset& subset) {
    return Queries{take(latents, subset.rows),
                   {take(pass.angles.cosines, subset.rows), take(pass.angles.sines, subset.rows)},
                   {subset.runs, take(selection, subset.rows)}};
  };
  // A rank with no rows still runs one form, which keeps the collectives above in its backward pass.
  if (plan.expanded.rows.empty()) return {layout.leave(attend_absorbed(queries(plan.absorbed), keys)), selection};
  Tensor out = attend_expanded(queries(plan.expanded), take(keys, plan.key_rows));
  if (!plan.absorbed.rows.empty()) {
    const Tensor order =
        at::cat({index_tensor(plan.expanded.rows, out.device()), index_tensor(plan.absorbed.rows, out.device())})
            .argsort();
    out = at::cat({out, attend_absorbed(queries(plan.absorbed), keys)}).index_select(0, order);
  }
  return {layout.leave(out), selection};
}

int64_t LatentAttention::crossover(const Pass& pass, const Tensor& selection) const {
  if (pass.attention != AttentionForm::kAuto) return pass.attention == AttentionForm::kAbsorbed ? 0 : kNever;
  if (pass.cache != nullptr && pass.layout.rows() == 1) return 0;  // one query does not repay expanding all its keys
  // Multiply-adds for a query, a key and a head. The expanded form pays them for every key that a query sees, masked
  // or not, and the absorbed form only for those selected.
  const int64_t expanded = content_ + rotary_ + value_;
  const int64_t absorbed = 2 * latent_ + rotary_;
  if (absorbed < expanded) return 0;
  return selection.defined() ? selection.size(1) * absorbed / expanded : kNever;
}

Tensor LatentAttention::attend_expanded(const Queries& queries, const Tensor& keys) const {
  const Tensor q = query_up_->apply(queries.latents).unflatten(1, {-1, content_ + rotary_});
  const Tensors key_parts = keys.split_with_sizes({latent_, rotary_}, 1);
  const int64_t heads = q.size(1);
  const Tensors expanded =
      key_value_up_->apply(key_parts[0]).unflatten(1, {heads, -1}).split_with_sizes({content_, value_}, 2);
  const Tensor k = at::cat({expanded[0], key_parts[1].unsqueeze(1).expand({-1, heads, -1})}, 2);
  const Tensor mixed = ops::flash_attention(ops::rotate(q, queries.angles, content_, pairing_), k,
                                            expanded[1].contiguous(), queries.visibility, scale_);
  return output_->apply(mixed.flatten(1));
}

Tensor LatentAttention::attend_absorbed(const Queries& queries, const Tensor& keys) const {
  const Tensors q =
      query_up_->apply(queries.latents).unflatten(1, {-1, content_ + rotary_}).split_with_sizes({content_, rotary_}, 2);
  const Tensor mixed =
      ops::sparse_attention(key_value_up_->absorb(q[0], {0, content_}), ops::rotate(q[1], queries.angles, 0, pairing_),
                            keys, queries.visibility, scale_);
  return output_->apply(key_value_up_->expand(mixed, {content_, content_ + value_}).flatten(1));
}

int64_t LatentAttention::saved_width() const {
  return 8 * (latent_ + rotary_) + heads_ * (content_ + 2 * rotary_ + 2 * latent_ + value_);
}

}  // namespace gloam
