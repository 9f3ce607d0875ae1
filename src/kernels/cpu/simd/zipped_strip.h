// The register tile for gathered rows of bfloat16, which it pairs as it loads them. A paired copy would cost more than
// that, since few strips share it.
#pragma once

#include "kernels/cpu/simd/strip.h"

namespace gloam::kernels {
namespace {

// Pairs 32 columns of two rows. The cheap shuffles stay within a quarter of the vector, and so the two results take
// turns at four columns each.
GLOAM_INLINE void zip(const float* even_row, const float* odd_row, Floats* pairs) {
  const auto a = load<HalfWordPairs>(even_row);
  const auto b = load<HalfWordPairs>(odd_row);
  pairs[0] = same_bits<Floats>(__builtin_shufflevector(a, b, 0, 32, 1, 33, 2, 34, 3, 35, 8, 40, 9, 41, 10, 42, 11, 43,
                                                       16, 48, 17, 49, 18, 50, 19, 51, 24, 56, 25, 57, 26, 58, 27, 59));
  pairs[1] = same_bits<Floats>(__builtin_shufflevector(a, b, 4, 36, 5, 37, 6, 38, 7, 39, 12, 44, 13, 45, 14, 46, 15, 47,
                                                       20, 52, 21, 53, 22, 54, 23, 55, 28, 60, 29, 61, 30, 62, 31, 63));
}

// Adds the sums of those two results to the first `count` of their columns.
GLOAM_INLINE void add_unzipped(Floats a, Floats b, float* out, int64_t count) {
  const Floats ordered[] = {
      __builtin_shufflevector(a, b, 0, 1, 2, 3, 16, 17, 18, 19, 4, 5, 6, 7, 20, 21, 22, 23),
      __builtin_shufflevector(a, b, 8, 9, 10, 11, 24, 25, 26, 27, 12, 13, 14, 15, 28, 29, 30, 31)};
  for_vectors(count, [&](int64_t at, int64_t lanes)
                         GLOAM_INLINE_LAMBDA { store(load(out + at, lanes) + ordered[at / kLanes], out + at, lanes); });
}

// `Zips` times 32 columns, of which the last have `last_count`.
template <int64_t Rows, int64_t Zips>
GLOAM_INLINE void add_zipped_tile(const Strip& strip, int64_t column, int64_t last_count) {
  Floats sums[Rows][2 * Zips] = {};
  const int32_t* keys = strip.right.rows;
  const int64_t stride = strip.right.row_stride;
  const int64_t left_step = strip.left_step;
  const float* panel = strip.right.data + column / 2;
  const float* next = strip.left[0];
  for_steps(strip, [&](int64_t k) GLOAM_INLINE_LAMBDA {
    const float* even_row = panel + keys[2 * k] * stride;
    const float* odd_row = panel + keys[2 * k + 1] * stride;
    Floats right[2 * Zips];
#pragma GCC unroll 2
    for (int64_t i = 0; i < Zips; ++i) zip(even_row + i * kLanes, odd_row + i * kLanes, right + 2 * i);
    add_products<BFloat16Pairs>(sums, [left = take(next, left_step)](int64_t row) { return left + row; }, right);
  });
#pragma GCC unroll 6
  for (int64_t row = 0; row < Rows; ++row) {
#pragma GCC unroll 2
    for (int64_t i = 0; i < Zips; ++i) {
      add_unzipped(sums[row][2 * i], sums[row][2 * i + 1], strip.out[row] + column + i * kZippedColumns,
                   i + 1 < Zips ? kZippedColumns : last_count);
    }
  }
}

template <int64_t Rows = kStripRows>
void add_zipped_strip(const Strip& strip) {
  if constexpr (Rows > 1) {
    if (strip.rows < Rows) return add_zipped_strip<Rows - 1>(strip);
  }
  int64_t column = 0;
  for (; column + 2 * kZippedColumns <= strip.columns; column += 2 * kZippedColumns) {
    add_zipped_tile<Rows, 2>(strip, column, kZippedColumns);
  }
  for (; column < strip.columns; column += kZippedColumns) {
    const int64_t rest = strip.columns - column;
    add_zipped_tile<Rows, 1>(strip, column, rest < kZippedColumns ? rest : kZippedColumns);
  }
}

}  // namespace
}  // namespace gloam::kernels
