#include "kernels/cpu/attention/attention_block.h"

#include <array>
#include <cmath>
#include <limits>

#include "kernels/cpu/bfloat16_pairs.h"

namespace gloam::kernels {
namespace {

// A narrow tile takes some columns of the keys at a time, which then stay in L1 for all strips. Gathered rows lie on
// too many pages for more than a panel. A wide tile gains by neither.
int64_t columns_at_once(const InRows& keys, int64_t width) {
  constexpr int64_t kColumnsInL1 = 64;
  if (simd().panel_width >= kColumnsInL1) return width;
  return keys.index != nullptr ? simd().panel_width : kColumnsInL1;
}

// Ascending rows with no gap need no index.
InRows ungathered(const InRows& rows, std::span<const int32_t> index) {
  if (index.empty() || index.back() - index.front() >= std::ssize(index)) return rows;
  return {rows.row(0), rows.stride};
}

float* filled(Scratch& scratch, int64_t count, float value) {
  float* data = scratch.reserve(count);
  std::fill_n(data, count, value);
  return data;
}

// Rows of the table's type and stride.
Matrix table_rows(const KeyLayout& layout, float* data, int64_t rows, int64_t columns) {
  if (!layout.paired) return float_matrix(data, rows, columns, layout.stride());
  return {data, Element::kBFloat16, rows, columns, 2 * layout.stride()};
}

}  // namespace

KeyLayout KeyLayout::of(int64_t key_width, int64_t value_offset, int64_t value_width, bool may_round) {
  const bool whole_words = key_width % 2 == 0 && value_width % 2 == 0;
  const bool paired = may_round && whole_words && tiles_gain_by_pairs();
  return {key_width, round_up(value_offset, paired ? kZippedColumns : kPadding), value_width, paired};
}

void KeyLayout::fill(const Matrix& from, float* row, int64_t offset) const {
  if (!paired) return read_rows(from, row + offset, stride());
  read_rows(from, reinterpret_cast<uint16_t*>(row) + offset, 2 * stride());
}

void AttentionBlock::begin(KeyLayout layout, int64_t vectors, float scale) {
  layout_ = layout;
  vectors_ = vectors;
  scale_ = scale;
  ahead_.clear();
}

void AttentionBlock::load(Parts parts, float* rows) const {
  int64_t column = 0;
  for (const Matrix& part : parts) {
    layout_.fill(part, rows, column);
    column += part.columns;
  }
  const int64_t end = layout_.words(std::max(layout_.key_width, layout_.value_width));
  for (int64_t vector = 0; vector < vectors_; ++vector) {
    float* row = rows + vector * layout_.stride();
    std::fill(row + layout_.words(column), row + end, 0.0F);
  }
}

Panels AttentionBlock::pack_columns(float* rows, int64_t width, Scratch& storage) const {
  return folded_if_narrow(
      right_operand(table_rows(layout_, rows, vectors_, width).transposed(), layout_.paired, storage),
      layout_.words(width), storage);
}

void AttentionBlock::multiply(KeyRows keys, int64_t offset, int64_t width, const Panels& vectors, Scores products) {
  multiply_tiles({keys.table + layout_.words(offset), layout_.stride(), 1, keys.rows.data()}, vectors,
                 {products.data, products.width}, {products.keys, layout_.words(width), products.width},
                 Write::kReplace, &ahead_);
}

void AttentionBlock::score(const KeyChunk& chunk, const Panels& queries, Scores scores) {
  multiply(chunk.keys, 0, layout_.key_width, queries, scores);
  simd().scale_scores(scores, scale_, chunk.visible);
}

void AttentionBlock::add_weighted(KeyRows keys, int64_t offset, int64_t width, Scores weights, float* sums) {
  const float* table = keys.table + layout_.words(offset);
  if (layout_.paired) {
    std::array<int32_t, kChunkKeys + 1> index{};
    *std::ranges::copy(keys.rows, index.begin()).out = keys.rows.back();  // an odd last key pairs with a weight of 0
    const Matrix by_vector = float_matrix(weights.data, weights.keys, vectors_, weights.width).transposed();
    return multiply_tiles(as_pairs(by_vector, paired_weights_),
                          {table, layout_.stride(), 0, index.data(), /*paired=*/true}, {sums, width},
                          {vectors_, layout_.words(weights.keys), width}, Write::kAdd, &ahead_);
  }
  const InRows rows = ungathered({table, layout_.stride(), 1, keys.rows.data()}, keys.rows);
  const int64_t step = columns_at_once(rows, width);
  for (int64_t column = 0; column < width; column += step) {
    multiply_tiles({weights.data, 1, weights.width}, unpacked({rows.data + column, rows.stride, 1, rows.index}),
                   {sums + column, width}, {vectors_, weights.keys, std::min(step, width - column)}, Write::kAdd,
                   &ahead_);
  }
}

void AttentionForward::begin(KeyLayout layout, Parts queries, float scale) {
  AttentionBlock::begin(layout, queries.begin()->rows, scale);
  load(queries, rows_.reserve(vectors() * layout.stride()));
  query_columns_ = pack_columns(rows_.data(), layout.key_width, packed_queries_);
  weights_.reserve(kChunkKeys * padded());
  decay_.reserve(padded());
  filled(sums_, vectors() * layout.value_width, 0);
  filled(totals_, padded(), 0);
  filled(peaks_, padded(), std::numeric_limits<float>::lowest());  // finite, since -inf less -inf is NaN
}

void AttentionForward::attend(const KeyChunk& chunk) {
  const Scores weights{weights_.data(), std::ssize(chunk.keys.rows), padded()};
  const Scores scores{chunk.scores != nullptr ? chunk.scores : weights.data, weights.keys, weights.width};
  const int64_t width = layout().value_width;
  score(chunk, query_columns_, scores);
  simd().softmax_step(scores, weights.data, peaks_.data(), totals_.data(), decay_.data());
  simd().scale_rows({sums_.data(), width, sums_.data(), width, vectors(), width}, decay_.data());
  add_weighted(chunk.keys, layout().value_offset, width, weights, sums_.data());
}

void AttentionForward::finish(const Matrix& out, const Matrix& statistics) {
  const int64_t width = layout().value_width;
  for (int64_t vector = 0; vector < vectors(); ++vector) {
    const float total = totals_.data()[vector];
    decay_.data()[vector] = total == 0 ? 1 : 1 / total;
    auto* row = static_cast<float*>(statistics.address(vector, 0));
    row[1] = peaks_.data()[vector];
    row[0] = total == 0 ? 0 : row[1] + std::log(total);
  }
  simd().scale_rows({sums_.data(), width, sums_.data(), width, vectors(), width}, decay_.data());
  write_rows(sums_.data(), width, out);
}

void AttentionBackward::begin(KeyLayout layout, Parts queries, float scale, const Results& results, KeyFactors& factors,
                              int64_t slots) {
  const auto& [out, out_gradient, statistics] = results;
  AttentionBlock::begin(layout, out.rows, scale);
  // The queries and then the output's gradient, each in whole words of the depth.
  const int64_t half = layout.paired ? round_up(vectors(), 2) : vectors();
  float* rows =
      half > vectors() ? filled(rows_, 2 * half * layout.stride(), 0) : rows_.reserve(2 * half * layout.stride());
  float* gradient_rows = rows + half * layout.stride();
  load(queries, rows);
  load({out_gradient}, gradient_rows);
  has_query_columns_ = false;
  gradient_columns_ = pack_columns(gradient_rows, layout.value_width, packed_gradient_);

  factors_ = &factors;
  factors.layout_ = layout;
  factors.depth_ = layout.words(half);
  factors.vectors_ = right_operand(table_rows(layout, rows, 2 * half, std::max(layout.key_width, layout.value_width)),
                                   layout.paired, factors.packed_);
  factors.weights_.reserve(slots * 2 * factors.depth_);

  read_rows(statistics.column_block({0, 1}), filled(log_sums_, padded(), 0), 1);
  float* deltas = filled(deltas_, padded(), 0);
  const InRows outs = as_float32(out, out_);
  const InRows gradients = as_float32(out_gradient, out_gradient_);
  for (int64_t vector = 0; vector < vectors(); ++vector) {
    deltas[vector] = simd().dot(outs.row(vector), gradients.row(vector), out.columns);
  }
  filled(sums_, vectors() * layout.key_width, 0);
  probabilities_.reserve(kChunkKeys * padded());
  score_gradients_.reserve(kChunkKeys * padded());
}

void AttentionBackward::weigh(const KeyChunk& chunk, int64_t slot) {
  const int64_t count = std::ssize(chunk.keys.rows);
  const Scores scores{chunk.scores != nullptr ? chunk.scores : probabilities_.data(), count, padded()};
  if (chunk.scores == nullptr) {
    if (!std::exchange(has_query_columns_, true)) {
      query_columns_ = pack_columns(rows_.data(), layout().key_width, packed_queries_);
    }
    score(chunk, query_columns_, scores);
  }
  multiply(chunk.keys, layout().value_offset, layout().value_width, gradient_columns_,
           {score_gradients_.data(), count, padded()});
  simd().softmax_gradient(
      {scores, scale(), probabilities_.data(), score_gradients_.data(), log_sums_.data(), deltas_.data()});

  // A last odd vector pairs with a column of the padding, which is finite and meets a row of zeros.
  const int64_t depth = factors_->depth_;
  const int64_t per_word = layout().paired ? 2 : 1;
  const auto copy = layout().paired ? simd().round_to_bfloat16 : simd().copy_float32;
  const int64_t columns = depth * per_word;
  copy({score_gradients_.data(), padded(), factors_->weights(slot), 2 * columns, count, columns});
  copy({probabilities_.data(), padded(), factors_->weights(slot) + depth, 2 * columns, count, columns});
}

void AttentionBackward::add_to_queries(KeyRows keys) {
  add_weighted(keys, 0, layout().key_width, {score_gradients_.data(), std::ssize(keys.rows), padded()}, sums_.data());
}

void AttentionBackward::finish(Parts query_gradients) {
  int64_t column = 0;
  for (const Matrix& part : query_gradients) {
    write_rows(sums_.data() + column, layout().key_width, part);
    column += part.columns;
  }
}

void KeyFactors::add_to(KeyGradientRows keys, int64_t slot, Lookahead* ahead) const {
  // Some words of the depth times some columns of the vectors, into the keys' columns from `offset` on.
  const auto add = [&](Range depth, Range columns, int64_t offset) {
    if (columns.empty()) return;
    Panels right = vectors_;
    right.data += depth.begin * right.row_stride + columns.begin / simd().panel_width * right.panel_stride;
    multiply_tiles({weights(slot) + depth.begin, 2 * depth_}, right,
                   {keys.table + offset, layout_.gradient_stride(), 1, keys.rows.data()},
                   {std::ssize(keys.rows), depth.size(), columns.size()}, Write::kAdd, ahead);
  };
  // Where a value is the start of its key, one product has both sums.
  const int64_t shared =
      layout_.value_offset > 0 ? 0 : std::min(layout_.key_width, round_up(layout_.value_width, simd().panel_width));
  add({0, 2 * depth_}, {0, shared}, 0);
  add({0, depth_}, {shared, layout_.key_width}, shared);
  if (shared == 0) add({depth_, 2 * depth_}, {0, layout_.value_width}, layout_.value_offset);
}

void KeyFactors::add_vectors_to(Lookahead& ahead) const {
  ahead.add(vectors_.data, 2 * depth_ * layout_.key_width * int64_t{sizeof(float)});
}

}  // namespace gloam::kernels
