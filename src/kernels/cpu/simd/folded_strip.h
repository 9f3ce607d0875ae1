// The register tile for a right operand of one vector's width, such as LoRA's factors or the heads of a query. The
// usual tile would load a word for each multiplication. Here a vector holds kFoldedSteps steps of the depth for a
// quarter of the columns, so that the tile is as wide as any other.
#pragma once

#include "kernels/cpu/simd/strip.h"

namespace gloam::kernels {
namespace {

using Quarter = float __attribute__((vector_size(4 * kFoldedSteps)));

// Transposes the 4 x 4 block in each quarter of the vectors.
GLOAM_INLINE void transpose_quarters(Floats (&vectors)[kFoldedSteps]) {
#pragma GCC unroll 2
  for (int stage = 0; stage < 2; ++stage) {
    const Floats before[] = {vectors[0], vectors[1], vectors[2], vectors[3]};
#pragma GCC unroll 2
    for (int64_t pair = 0; pair < 2; ++pair) {
      const Floats a = before[pair];
      const Floats b = before[pair + 2];
      vectors[2 * pair] = __builtin_shufflevector(a, b, 0, 16, 1, 17, 4, 20, 5, 21, 8, 24, 9, 25, 12, 28, 13, 29);
      vectors[2 * pair + 1] = __builtin_shufflevector(a, b, 2, 18, 3, 19, 6, 22, 7, 23, 10, 26, 11, 27, 14, 30, 15, 31);
    }
  }
}

inline void fold_panel(float* panel, int64_t depth) {
  for (int64_t k = 0; k < depth; k += kFoldedSteps) {
    Floats rows[kFoldedSteps];
#pragma GCC unroll 4
    for (int64_t step = 0; step < kFoldedSteps; ++step) {
      rows[step] = k + step < depth ? load(panel + (k + step) * kLanes) : Floats{};
    }
    transpose_quarters(rows);
#pragma GCC unroll 4
    for (int64_t step = 0; step < kFoldedSteps; ++step) store(rows[step], panel + (k + step) * kLanes);
  }
}

GLOAM_INLINE Floats in_each_quarter(Quarter words) {
#ifdef __AVX512F__
  return _mm512_broadcast_f32x4(words);  // GCC would take the shuffle below through the stack
#else
  return __builtin_shufflevector(words, words, 0, 1, 2, 3, 0, 1, 2, 3, 0, 1, 2, 3, 0, 1, 2, 3);
#endif
}

template <typename Format, int64_t Rows>
GLOAM_INLINE void add_folded_steps(Floats (&sums)[Rows][kFoldedSteps], const float* const (&left)[Rows],
                                   const float* panel, int64_t k, int64_t steps) {
  Floats right[kFoldedSteps];
#pragma GCC unroll 4
  for (int64_t vector = 0; vector < kFoldedSteps; ++vector) right[vector] = load(panel + (k + vector) * kLanes);
#pragma GCC unroll 6
  for (int64_t row = 0; row < Rows; ++row) {
    const Floats factors = in_each_quarter(load<Quarter>(left[row] + k, steps));
#pragma GCC unroll 4
    for (int64_t vector = 0; vector < kFoldedSteps; ++vector) {
      sums[row][vector] = Format::multiply_add(sums[row][vector], factors, right[vector]);
    }
  }
}

// The left operand's step is 1.
template <typename Format, int64_t Rows = kStripRows>
void multiply_folded_strip(const Strip& strip) {
  if constexpr (Rows > 1) {
    if (strip.rows < Rows) return multiply_folded_strip<Format, Rows - 1>(strip);
  }
  Floats sums[Rows][kFoldedSteps] = {};
  const float* left[Rows];
#pragma GCC unroll 6
  for (int64_t row = 0; row < Rows; ++row) left[row] = strip.left[row];
  const float* panel = strip.right.data;
  const int64_t depth = strip.depth;
  Pieces ahead = *strip.ahead;
  int64_t k = 0;
#pragma GCC unroll 1
  for (; k + kFoldedSteps <= depth; k += kFoldedSteps) {
    if (k % (kFoldedSteps * kUnrolledSteps) == 0) fetch_piece(ahead);
    add_folded_steps<Format>(sums, left, panel, k, kFoldedSteps);
  }
  if (k < depth) add_folded_steps<Format>(sums, left, panel, k, depth - k);
  strip.ahead->next = ahead.next;

#pragma GCC unroll 6
  for (int64_t row = 0; row < Rows; ++row) {
    transpose_quarters(sums[row]);
    const Floats sum = (sums[row][0] + sums[row][1]) + (sums[row][2] + sums[row][3]);
    for_vectors(strip.columns, [&](int64_t /*at*/, int64_t lanes) {
      store(strip.has_addends ? load(strip.addends[row], lanes) + sum : sum, strip.out[row], lanes);
    });
  }
}

}  // namespace
}  // namespace gloam::kernels
