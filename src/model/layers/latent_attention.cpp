#include "model/layers/latent_attention.h"

#include <limits>

#include "model/layers/rope.h"
#include "ops/gpu/attention.h"
#include "ops/indexer_loss.h"
#include "ops/timed_scope.h"

namespace gloam {
namespace {

constexpr int64_t kNever = std::numeric_limits<int32_t>::max();

// The time that one of the absorbed form's multiply-adds takes on a CPU, in both passes, over the expanded form's.
// docs/internals/kernels.md has the measurement. It is a constant, since the crossover decides a run's last bits.
constexpr double kAbsorbedPrice = 0.93;

// No row is taken twice.
Tensor take(const Tensor& x, const std::vector<int64_t>& rows) {
  const bool is_all = x.size(0) == std::ssize(rows) && std::ranges::is_sorted(rows);
  return is_all ? x : x.index_select(0, index_tensor(rows, x.device()));
}

// From this rank's heads of all rows, [rows, heads, width], to all heads of its own rows.
Tensor trade_rows_for_heads(const Tensor& x, int64_t all_heads, const Group& tensor) {
  if (tensor.alone()) return x;
  const int64_t own_rows = tensor.share(x.size(0)).size();
  const Counts heads = even_counts(all_heads, tensor.size());
  Counts sent = even_counts(x.size(0), tensor.size());
  Counts received = heads;
  for (int64_t& count : sent) count *= x.size(1);
  for (int64_t& count : received) count *= own_rows;
  Tensors parts = tensor.all_to_all(x.flatten(0, 1), sent, received).split_with_sizes(received);
  for (size_t rank = 0; rank < parts.size(); ++rank) parts[rank] = parts[rank].unflatten(0, {own_rows, heads[rank]});
  return at::cat(parts, 1);
}

}  // namespace

LatentAttention::LatentAttention(const Scope& scope, const Config& config, Selector selector, IndexerStyle indexer,
                                 double norm_epsilon)
    : Block(scope),
      tensor_(&scope.mesh().tensor),
      dropout_tokens_(&scope.dropout_tokens()),
      selector_(selector),
      heads_(config.size("num_attention_heads")),
      latent_(config.size("kv_lora_rank")),
      content_(config.size("qk_nope_head_dim")),
      rope_(config.integer("qk_rope_head_dim", 0)),
      value_(config.size("v_head_dim")),
      pairing_(config.flag("rope_interleave", true) ? ops::Pairing::kInterleaved : ops::Pairing::kHalves),
      scale_(long_context_sharpening(config) / std::sqrt(content_ + rope_)),
      latent_norm_(scope.child("kv_a_layernorm"), latent_, norm_epsilon) {
  config.expect("num_key_value_heads", heads_);
  const int64_t hidden = config.size("hidden_size");
  const int64_t query_width = content_ + rope_;
  const bool bias = config.flag("attention_bias", false);
  if (config.has("q_lora_rank")) {
    const int64_t query_latent = config.size("q_lora_rank");
    query_down_ = &scope.projection("q_a_proj", query_latent, hidden, {}, bias);
    query_norm_.emplace(scope.child("q_a_layernorm"), query_latent, norm_epsilon);
    query_up_ = &scope.projection("q_b_proj", heads_ * query_width, query_latent, Split::rows(query_width));
    query_up_->set_head_matrices({query_width});
  } else {
    query_up_ = &scope.projection("q_proj", heads_ * query_width, hidden, Split::rows(query_width));
  }
  key_value_down_ = &scope.projection("kv_a_proj_with_mqa", latent_ + rope_, hidden, {}, bias);
  key_value_up_ = &scope.projection("kv_b_proj", heads_ * (content_ + value_), latent_, Split::rows(content_ + value_));
  key_value_up_->set_bands(
      {content_ + value_, {{"key rows", {0, content_}}, {"value rows", {content_, content_ + value_}}}});
  key_value_up_->set_head_matrices({content_, value_});
  query_up_->mark_as_scaling_logits();
  key_value_up_->mark_as_scaling_logits();
  key_value_up_->mark_as_absorbed();
  output_ = &scope.projection("o_proj", hidden, heads_ * value_, Split::columns(value_), bias);
  if (selector != Selector::kNone) candidates_.emplace(config, indexer);
  if (selector == Selector::kOwnIndexer) {
    indexer_.emplace(scope.child("indexer").with_role(Role::kIndexer), config, indexer);
  }
  if (selector == Selector::kEarlierLayer) scope.carry("indexer");
}

std::string LatentAttention::kind() const {
  if (selector_ == Selector::kNone) return "dense latent attention";
  return indexer_ ? "attention with an indexer" : "attention with a shared selection";
}

State LatentAttention::forward(const State& input, const MicroBatch& micro_batch, Choices& choices) const {
  const TokenLayout& layout = micro_batch.layout;
  const Tensors down = query_norm_ ? Projection::apply_together({query_down_, key_value_down_}, input.hidden)
                                   : Tensors{input.hidden, key_value_down_->apply(input.hidden)};
  const Tensor query_latents = query_norm_ ? (*query_norm_)(down[0]) : down[0];
  State output{{}, input.selection, input.scoring, {micro_batch.new_peaks(softmax_heads().own.size())}};
  if (indexer_) {
    output.scoring = indexer_->select(input.hidden, query_latents, micro_batch, choices);
    output.selection = choices.selection;
  }

  // Only latents cross between ranks: they are a small fraction of the keys and values that they stand for.
  const Tensors compressed = down[1].split_with_sizes({latent_, rope_}, 1);
  const Tensor unturned = layout.to_tensor_parallel(at::cat({latent_norm_(compressed[0]), compressed[1]}, 1));
  const Tensor keys = micro_batch.all_keys(
      this, ops::rope(backend(), unturned.unsqueeze(1), micro_batch.angles, latent_, pairing_).squeeze(1));
  const Tensor latents = layout.to_tensor_parallel(query_latents);
  const auto of_rows = [this, output, &micro_batch, memo = choices.memo.get()](const Tensors& inputs, Range rows) {
    return attend(inputs[0], inputs[1], rows, output, micro_batch, memo);
  };
  output.hidden = layout.from_tensor_parallel(micro_batch.mix_in_parts({latents, keys}, 0, latents.size(0), of_rows));
  if (micro_batch.wants_side_losses()) add_indexer_loss(latents, keys, micro_batch, output);
  return output;
}

Tensor LatentAttention::attend(const Tensor& latents, const Tensor& keys, Range rows, const State& output,
                               const MicroBatch& micro_batch, ops::Memo* memo) const {
  const ops::Runs runs = runs_within(micro_batch.layout.runs(), rows);
  const int64_t border = crossover(micro_batch, runs, output.selection);
  const AttentionPlan plan = plan_attention(runs, border);
  const auto queries = [&](const QuerySubset& subset) {
    const auto of_subset = [&](const Tensor& all) {
      return all.defined() ? take(rows_of(all, rows), subset.rows) : all;
    };
    // A selection leaves out nothing of what a query sees, until that is more than it has slots for.
    const bool selects = output.selection.defined() && (&subset == &plan.absorbed || border > output.selection.size(1));
    return Queries{of_subset(latents),
                   {of_subset(micro_batch.angles.cosines), of_subset(micro_batch.angles.sines)},
                   {subset.runs, selects ? of_subset(output.selection) : Tensor(), micro_batch.decodes()},
                   output.side.peak_logits,
                   memo,
                   micro_batch.keeps_scores,
                   of_subset(micro_batch.dropout_seeds)};
  };
  // A rank with no rows still runs one form, which keeps the collectives above in its backward pass.
  if (plan.expanded.rows.empty()) return attend_absorbed(queries(plan.absorbed), keys);
  Tensor out = attend_expanded(queries(plan.expanded), take(keys, plan.key_rows));
  if (plan.absorbed.rows.empty()) return out;
  out = at::cat({out, attend_absorbed(queries(plan.absorbed), keys)});
  if (plan.expanded.rows.back() < plan.absorbed.rows.front()) return out;
  const Tensor order = at::cat({index_tensor(plan.expanded.rows), index_tensor(plan.absorbed.rows)}).argsort();
  return out.index_select(0, upload(order, out.device()));
}

int64_t LatentAttention::crossover(const MicroBatch& micro_batch, const ops::Runs& runs,
                                   const Tensor& selection) const {
  // One query does not repay expanding all its keys.
  if (micro_batch.attention == AttentionForm::kAuto && micro_batch.decodes()) return 0;
  if (!selection.defined()) return crossover(micro_batch.attention, 0);
  const int64_t selected = selection.size(1);
  if (!backend().uses_gpu_kernel(selection)) return crossover(micro_batch.attention, selected);
  int64_t early = 0;
  for (const ops::Run& run : runs) early += std::clamp<int64_t>(selected - run.position, 0, run.rows.size());
  return crossover_on_gpu(micro_batch.attention, selected, early, runs.empty() ? 0 : runs.back().rows.end);
}

// A GPU's flash attention takes no selection, and so only the queries that leave nothing out. To run both forms
// costs copies and launches, which those queries repay if they are the greater part.
int64_t LatentAttention::crossover_on_gpu(AttentionForm form, int64_t selected, int64_t early, int64_t queries) const {
  if (form != AttentionForm::kAuto || selected == 0) return crossover(form, selected);
  return 2 * early > queries && crossover(form, selected) > 0 ? selected : 0;
}

int64_t LatentAttention::crossover(AttentionForm form, int64_t selected) const {
  if (form != AttentionForm::kAuto) return form == AttentionForm::kAbsorbed ? 0 : kNever;
  // Multiply-adds for a query, a key and a head. The expanded form pays them for every key that a query sees, masked
  // or not, and the absorbed form only for those selected.
  const int64_t expanded = content_ + rope_ + value_;
  const int64_t absorbed = 2 * latent_ + rope_;
  if (absorbed < expanded) return 0;
  return selected > 0
             ? std::llround(kAbsorbedPrice * static_cast<double>(selected * absorbed) / static_cast<double>(expanded))
             : kNever;
}

Tensor LatentAttention::attend_expanded(const Queries& queries, const Tensor& keys) const {
  const DropoutScope of_these(*dropout_tokens_, {queries.dropout_seeds});
  const Tensor q = query_up_->apply(queries.latents).unflatten(1, {-1, content_ + rope_});
  const Tensors key_parts = keys.split_with_sizes({latent_, rope_}, 1);
  const Tensor mixed = ops::expanded_attention(backend(), ops::rope(backend(), q, queries.angles, content_, pairing_),
                                               key_value_up_->apply(key_parts[0]).unflatten(1, {q.size(1), -1}),
                                               key_parts[1], queries.visibility, scale_, queries.peaks,
                                               {.memo = queries.memo, .keeps_scores = queries.keeps_scores});
  return output_->apply(mixed.flatten(1));
}

std::pair<Tensor, Tensor> LatentAttention::query_parts(const Tensor& latents, const ops::Angles& angles) const {
  const Tensors q =
      query_up_->apply(latents).unflatten(1, {-1, content_ + rope_}).split_with_sizes({content_, rope_}, 2);
  return {q[0], ops::rope(backend(), q[1], angles, 0, pairing_)};
}

Tensor LatentAttention::attend_absorbed(const Queries& queries, const Tensor& keys) const {
  const DropoutScope of_these(*dropout_tokens_, {queries.dropout_seeds});
  const auto [content, rope_parts] = query_parts(queries.latents, queries.angles);
  const ops::Savings savings{queries.memo, [this, narrow = content.detach()] { return absorb(narrow); },
                             queries.keeps_scores};
  const Tensor mixed = ops::sparse_attention(backend(), absorb(content), rope_parts, keys, queries.visibility, scale_,
                                             queries.peaks, savings);
  return output_->apply(key_value_up_->expand(mixed, {content_, content_ + value_}).flatten(1));
}

// The indexer's target is a mean over all heads. In the absorbed form they share their keys, so one exchange of
// queries gives each tensor-parallel rank all that it needs for its own rows.
void LatentAttention::add_indexer_loss(const Tensor& latents, const Tensor& keys, const MicroBatch& micro_batch,
                                       State& output) const {
  if (!micro_batch.indexer_loss_runs || !candidates_) return;
  const ops::TimedScope timed("indexer loss");
  ops::Teacher teacher{{}, keys.detach(), scale_};
  {
    const at::NoGradGuard no_gradient;
    const auto [content, rope_parts] = query_parts(latents, micro_batch.angles);
    teacher.queries = trade_rows_for_heads(at::cat({absorb(content), rope_parts}, 2), heads_, *tensor_);
  }
  const ops::Student student{output.scoring, candidates_->pool_size, candidates_->slots};
  const Tensor selection =
      output.selection.defined() ? rows_of(output.selection, micro_batch.layout.own_rows()) : Tensor();
  const int64_t most_scores = ops::most_scores_on(keys.device());
  output.side.indexer_loss =
      ops::indexer_loss(backend(), student, teacher, {*micro_batch.indexer_loss_runs, selection}, most_scores);
  output.side.recall = ops::attention_recall(student, teacher, *micro_batch.indexer_loss_runs, most_scores);
}

// The rotary key is shared by all heads, so a head's rotary query takes the whole factor.
void LatentAttention::scale_logits(const Tensor& factors, double query_share) const {
  const Tensor whole = factors.unsqueeze(1);
  const auto by_row = [&](const Tensor& first, const Tensor& second, int64_t second_rows) {
    return at::cat({first.expand({heads_, content_}), second.expand({heads_, second_rows})}, 1).flatten();
  };
  query_up_->scale_outputs(by_row(whole.pow(query_share), whole, rope_));
  key_value_up_->scale_outputs(by_row(whole.pow(1 - query_share), at::ones_like(whole), value_));
}

// Shorter samples, and a context-parallel rank's share of one, may lie all in the form that keeps more.
int64_t LatentAttention::kept_scores(const MicroBatchShape& micro_batch, int64_t early, int64_t slots) const {
  const int64_t ranks = micro_batch.tensor_ranks;  // each of which pads its own heads
  const int64_t absorbed = early < micro_batch.length ? ranks * ops::kept_scores(ceil_div(heads_, ranks), slots) : 0;
  // A rank's share may lie just before the crossover, where a query sees twice as many keys as the mean one.
  const int64_t queries = micro_batch.splits_context ? std::min(2 * early, micro_batch.length) : early;
  return std::max(absorbed, queries > 0 ? ops::kept_expanded_scores(heads_, queries) / queries : 0);
}

Footprint LatentAttention::footprint(const MicroBatchShape& micro_batch) const {
  const int64_t hidden = output_->outer();
  const int64_t keys = latent_ + rope_;
  const int64_t query = content_ + rope_;
  const int64_t selected = candidates_ ? candidates_->slots * candidates_->pool_size : kNever;
  const bool selects = selected < micro_batch.length;
  const int64_t slots = selects ? selected : 0;
  const int64_t early =
      std::min(micro_batch.gpu ? crossover_on_gpu(micro_batch.attention, slots, slots, micro_batch.length)
                               : crossover(micro_batch.attention, slots),
               micro_batch.length);
  // The mean over a sample's positions of what each form takes, for all heads.
  const auto mean = [&](int64_t expanded, int64_t absorbed) {
    return heads_ * (early * expanded + (micro_batch.length - early) * absorbed) / micro_batch.length;
  };
  const int64_t absorbed_kept = query + rope_ + latent_ + output_->kept_input() / heads_;
  // The first queries see fewer keys than they could select.
  const int64_t absorbed_keys = selects
                                    ? selected - (early < selected ? selected * selected / (2 * micro_batch.length) : 0)
                                    : micro_batch.length / 2;
  const auto attention = static_cast<double>(mean(early / 2 * (query + value_), absorbed_keys * (latent_ + keys)));
  // Half of what the expanded form holds is keys and values, and a part of the queries may need all of those.
  const double whole = static_cast<double>(early) / static_cast<double>(2 * micro_batch.length);
  const int64_t scores = micro_batch.keeps_scores && selects ? kept_scores(micro_batch, early, slots) : 0;
  const bool memoises = !micro_batch.gpu || ops::has_flash_kernels(query, value_);  // the expanded form
  return {
      .kept = micro_batch.bytes_of(mean(2 * (query + value_), absorbed_kept) + key_value_down_->kept_input() + keys +
                                   query_up_->inner()) +
              float_bytes(scores),
      .kept_whole = micro_batch.bytes_of(query_up_->kept_input() + keys),
      .passing = micro_batch.bytes_of(mean(2 * (query + value_), 2 * latent_ + rope_)),
      .choices = indexer_ ? float_bytes(slots + indexer_->kept_width()) : 0,
      .summed = micro_batch.bytes_of(query_up_->inner() + keys + hidden),
      .keys = micro_batch.bytes_of(keys) + float_bytes(keys),
      .arithmetic = {.attention = attention,
                     .indexer = static_cast<double>(
                         indexer_ && selects ? indexer_->multiply_adds(micro_batch.length / 2) : 0)},
      .scratch = std::max(ops::flash_backward_bytes(early, query),
                          early < micro_batch.length ? ops::sparse_backward_bytes(micro_batch.length, slots, keys) : 0),
      .memo = {micro_batch.bytes_of(mean(memoises ? value_ : 0, latent_)),
               {.attention = memoises || early == 0 ? attention : 0}},
      .nesting = {0, (1 - whole) / kNestedParts + whole}};
}

}  // namespace gloam
