#include "kernels/cpu/attention_block.h"

#include <cmath>
#include <limits>

namespace gloam::kernels {
namespace {

float* filled(Scratch& scratch, int64_t count, float value) {
  float* data = scratch.reserve(count);
  std::fill_n(data, count, value);
  return data;
}

void scale_row(float* row, int64_t count, float factor) {
  for (int64_t i = 0; i < count; ++i) row[i] *= factor;
}

// scores [keys, padded vectors] = the keys' columns from `offset` on, times the vectors
void score(KeyRows keys, KeyLayout layout, int64_t offset, int64_t width, const Panels& vectors, Scores scores) {
  multiply_tiles({keys.table + offset, layout.stride(), 1, keys.rows.data()}, vectors, {scores.data, scores.width},
                 {scores.keys, width, scores.width}, Write::kReplace);
}

// sums [vectors, width] += the weights, transposed, times the keys' columns from `offset` on
void add_weighted(KeyRows keys, KeyLayout layout, int64_t offset, int64_t width, Scores weights, int64_t vectors,
                  float* sums) {
  multiply_tiles({weights.data, 1, weights.width},
                 unpacked({keys.table + offset, layout.stride(), 1, keys.rows.data()}), {sums, width},
                 {vectors, weights.keys, width}, Write::kAdd);
}

}  // namespace

void Vectors::load(Parts parts, float scale) {
  count_ = parts.begin()->rows;
  width_ = 0;
  for (const Matrix& part : parts) width_ += part.columns;
  stride_ = padded_stride(width_);
  float* rows = rows_.reserve(count_ * stride_);
  int64_t column = 0;
  for (const Matrix& part : parts) {
    read_rows(part, rows + column, stride_);
    column += part.columns;
  }
  for (float* row = rows; row < rows + count_ * stride_; row += stride_) {
    if (scale != 1) scale_row(row, width_, scale);
    std::fill(row + width_, row + stride_, 0.0F);
  }
}

Panels Vectors::pack_columns(Scratch& storage) const {
  return pack_panels(float_matrix(rows_.data(), count_, width_, stride_).transposed(), storage);
}

void AttentionForward::begin(KeyLayout layout, Parts queries, float scale) {
  layout_ = layout;
  queries_.load(queries, scale);
  query_columns_ = queries_.pack_columns(packed_queries_);
  const int64_t padded = queries_.padded_count();
  scores_.reserve(kChunkKeys * padded);
  decay_.reserve(padded);
  filled(sums_, queries_.count() * layout.value_width, 0);
  filled(totals_, padded, 0);
  filled(peaks_, padded, std::numeric_limits<float>::lowest());  // finite, since -inf less -inf is NaN
}

void AttentionForward::attend(KeyRows keys, const uint64_t* visible) {
  const Scores scores{scores_.data(), std::ssize(keys.rows), queries_.padded_count()};
  const int64_t width = layout_.value_width;
  score(keys, layout_, 0, layout_.key_width, query_columns_, scores);
  if (visible != nullptr) simd().mask_scores(scores, visible);
  simd().softmax_step(scores, peaks_.data(), totals_.data(), decay_.data());
  for (int64_t vector = 0; vector < queries_.count(); ++vector) {
    if (const float decay = decay_.data()[vector]; decay != 1) scale_row(sums_.data() + vector * width, width, decay);
  }
  add_weighted(keys, layout_, layout_.value_offset, width, scores, queries_.count(), sums_.data());
}

void AttentionForward::finish(const Matrix& out, const Matrix& statistics) {
  const int64_t width = layout_.value_width;
  for (int64_t vector = 0; vector < queries_.count(); ++vector) {
    const float total = totals_.data()[vector];
    if (total != 0) scale_row(sums_.data() + vector * width, width, 1 / total);
    auto* row = static_cast<float*>(statistics.address(vector, 0));
    row[1] = peaks_.data()[vector];
    row[0] = total == 0 ? 0 : row[1] + std::log(total);
  }
  write_rows(sums_.data(), width, out);
}

void AttentionBackward::begin(KeyLayout layout, Parts queries, float scale, const Matrix& out,
                              const Matrix& out_gradient, const Matrix& statistics, BlockInputs& inputs) {
  layout_ = layout;
  scale_ = scale;
  inputs_ = &inputs;
  inputs.queries.load(queries, scale);
  inputs.out_gradient.load({out_gradient});
  query_columns_ = inputs.queries.pack_columns(packed_queries_);
  gradient_columns_ = inputs.out_gradient.pack_columns(packed_gradient_);

  const int64_t padded = inputs.queries.padded_count();
  read_rows(statistics.column_block({0, 1}), filled(log_sums_, padded, 0), 1);
  float* deltas = filled(deltas_, padded, 0);
  read_rows(out, out_.reserve(out.rows * out.columns), out.columns);
  for (int64_t vector = 0; vector < out.rows; ++vector) {
    deltas[vector] =
        simd().dot(out_.data() + vector * out.columns, inputs.out_gradient.rows().row(vector), out.columns);
  }
  filled(sums_, out.rows * layout.key_width, 0);
}

void AttentionBackward::weigh(KeyRows keys, ChunkGradients chunk, const uint64_t* visible) {
  const Scores scores{chunk.probabilities, std::ssize(keys.rows), inputs_->queries.padded_count()};
  const Scores gradients{chunk.score_gradients, scores.keys, scores.width};
  score(keys, layout_, 0, layout_.key_width, query_columns_, scores);
  if (visible != nullptr) simd().mask_scores(scores, visible);
  score(keys, layout_, layout_.value_offset, layout_.value_width, gradient_columns_, gradients);
  simd().softmax_gradient(scores, gradients.data, log_sums_.data(), deltas_.data());
}

void AttentionBackward::add_to_queries(KeyRows keys, ChunkGradients chunk) {
  const Scores gradients{chunk.score_gradients, std::ssize(keys.rows), inputs_->queries.padded_count()};
  add_weighted(keys, layout_, 0, layout_.key_width, gradients, inputs_->queries.count(), sums_.data());
}

void AttentionBackward::finish(Parts query_gradients) {
  scale_row(sums_.data(), inputs_->queries.count() * layout_.key_width, scale_);
  int64_t column = 0;
  for (const Matrix& part : query_gradients) {
    write_rows(sums_.data() + column, layout_.key_width, part);
    column += part.columns;
  }
}

void add_key_gradients(KeyLayout layout, const BlockInputs& inputs, ChunkGradients chunk, KeyGradientRows keys) {
  const int64_t vectors = inputs.queries.count();
  const int64_t padded = inputs.queries.padded_count();
  // A chunk at a time, so that where key and value overlap, the second sum finds its rows in the cache.
  for (int64_t key = 0; key < std::ssize(keys.rows); key += kChunkKeys) {
    const int64_t count = std::min(kChunkKeys, std::ssize(keys.rows) - key);
    const int32_t* rows = keys.rows.data() + key;
    multiply_tiles({chunk.score_gradients + key * padded, padded}, unpacked(inputs.queries.rows()),
                   {keys.table, layout.stride(), 1, rows}, {count, vectors, layout.key_width}, Write::kAdd);
    multiply_tiles({chunk.probabilities + key * padded, padded}, unpacked(inputs.out_gradient.rows()),
                   {keys.table + layout.value_offset, layout.stride(), 1, rows}, {count, vectors, layout.value_width},
                   Write::kAdd);
  }
}

}  // namespace gloam::kernels
