// The register tile of every matmul.
#pragma once

#if defined(__AVX512F__) || defined(__AVX512BF16__)
#include <immintrin.h>
#endif

#include "kernels/cpu/simd.h"
#include "kernels/cpu/simd/vector.h"

namespace gloam::kernels {
namespace {

constexpr int64_t kTileVectors = GLOAM_REGISTERS / 8;
constexpr int64_t kPanelWidth = kTileVectors * kLanes;
constexpr int64_t kUnrolledSteps = 4;

// What a word of an operand holds, and how a step of the depth multiplies it.
struct SingleFloats {
  GLOAM_INLINE static Floats broadcast(const float* word) { return splat(*word); }
  GLOAM_INLINE static Floats multiply_add(Floats sum, Floats left, Floats right) { return sum + left * right; }
};

#ifdef __AVX512BF16__
struct BFloat16Pairs {
  GLOAM_INLINE static Floats broadcast(const float* word) {
    return same_bits<Floats>(Words{} + load<uint32_t>(word, 1));
  }
  GLOAM_INLINE static Floats multiply_add(Floats sum, Floats left, Floats right) {
    return _mm512_dpbf16_ps(sum, same_bits<__m512bh>(left), same_bits<__m512bh>(right));
  }
};
#endif

// One step of the depth: a column of the left operand times a row of the right one.
template <typename Format, int64_t Rows, int64_t Vectors>
GLOAM_INLINE void add_step(Floats (&sums)[Rows][Vectors], const float* const (&left)[Rows], int64_t offset,
                           const float* right_row) {
  Floats right[Vectors];
#pragma GCC unroll 4
  for (int64_t vector = 0; vector < Vectors; ++vector) right[vector] = load(right_row + vector * kLanes);
#pragma GCC unroll 6
  for (int64_t row = 0; row < Rows; ++row) {
    const Floats factor = Format::broadcast(left[row] + offset);
#pragma GCC unroll 4
    for (int64_t vector = 0; vector < Vectors; ++vector) {
      sums[row][vector] = Format::multiply_add(sums[row][vector], factor, right[vector]);
    }
  }
}

GLOAM_INLINE void fetch_piece(Pieces& ahead) {
  if (ahead.next == ahead.end) return;
  const uintptr_t piece = *ahead.next++;
#pragma GCC unroll 4
  for (uintptr_t at = 0; at < kPieceBytes; at += kLineBytes) {
    __builtin_prefetch(same_bits<const void*>(piece + at), 0, 2);
  }
}

template <typename Format, bool Gathered, int64_t Rows, int64_t Vectors>
GLOAM_INLINE void add_all_steps(Floats (&sums)[Rows][Vectors], const float* const (&left)[Rows], const Strip& strip,
                                const float* panel) {
  const int64_t depth = strip.depth;
  const int64_t left_step = strip.left_step;
  const int64_t row_stride = strip.right.row_stride;
  const int32_t* right_rows = strip.right.rows;
  const auto right_row = [&](int64_t k) { return panel + (Gathered ? right_rows[k] : k) * row_stride; };
  Pieces ahead = *strip.ahead;

  int64_t k = 0;
  if constexpr (!Gathered && Rows == kStripRows && Vectors == kTileVectors) {
    // Unrolling leaves fewer instructions beside the multiplications, which counts where two threads share a core. It
    // needs constant steps, or there would be too few registers for the addresses.
    if (left_step == 1 && row_stride == kPanelWidth) {
      for (; k + kUnrolledSteps <= depth; k += kUnrolledSteps) {
        fetch_piece(ahead);
#pragma GCC unroll 4
        for (int64_t at = k; at < k + kUnrolledSteps; ++at) add_step<Format>(sums, left, at, panel + at * kPanelWidth);
      }
    }
  }
#pragma GCC unroll 1
  for (; k < depth; ++k) {
    if (k % kUnrolledSteps == 0) fetch_piece(ahead);
    add_step<Format>(sums, left, k * left_step, right_row(k));
  }
  strip.ahead->next = ahead.next;
}

// One panel of a strip. Its last vector holds `last_lanes` columns.
template <typename Format, int64_t Rows, int64_t Vectors, bool Gathered>
GLOAM_INLINE void multiply_tile(const Strip& strip, const float* panel, int64_t column, int64_t last_lanes) {
  Floats sums[Rows][Vectors] = {};
  const float* left[Rows];
#pragma GCC unroll 6
  for (int64_t row = 0; row < Rows; ++row) {
    left[row] = strip.left[row];
    for (int64_t at = 0; at < Vectors * kLanes; at += kPadding) __builtin_prefetch(strip.out[row] + column + at, 1);
  }
  add_all_steps<Format, Gathered>(sums, left, strip, panel);

  const bool accumulate = strip.accumulate;
#pragma GCC unroll 6
  for (int64_t row = 0; row < Rows; ++row) {
    float* out = strip.out[row] + column;
#pragma GCC unroll 4
    for (int64_t vector = 0; vector < Vectors; ++vector) {
      const int64_t lanes = vector + 1 == Vectors ? last_lanes : kLanes;
      float* to = out + vector * kLanes;
      store(accumulate ? load(to, lanes) + sums[row][vector] : sums[row][vector], to, lanes);
    }
  }
}

// The columns from `column` on, which are fewer than a panel's.
template <typename Format, int64_t Rows, int64_t Vectors, bool Gathered>
void multiply_edge(const Strip& strip, const float* panel, int64_t column) {
  const int64_t last_lanes = strip.columns - column - (Vectors - 1) * kLanes;
  if (last_lanes == kLanes) return multiply_tile<Format, Rows, Vectors, Gathered>(strip, panel, column, kLanes);
  if (last_lanes > 0) return multiply_tile<Format, Rows, Vectors, Gathered>(strip, panel, column, last_lanes);
  if constexpr (Vectors > 1) multiply_edge<Format, Rows, Vectors - 1, Gathered>(strip, panel, column);
}

template <typename Format, int64_t Rows, bool Gathered>
void multiply_rows(const Strip& strip) {
  if constexpr (Rows > 1) {
    if (strip.rows < Rows) return multiply_rows<Format, Rows - 1, Gathered>(strip);
  }
  const float* panel = strip.right.data;
  int64_t column = 0;
  for (; column + kPanelWidth <= strip.columns; column += kPanelWidth, panel += strip.right.panel_stride) {
    multiply_tile<Format, Rows, kTileVectors, Gathered>(strip, panel, column, kLanes);
  }
  if (column < strip.columns) multiply_edge<Format, Rows, kTileVectors, Gathered>(strip, panel, column);
}

template <typename Format>
void multiply_strip(const Strip& strip) {
  if (strip.right.rows != nullptr) return multiply_rows<Format, kStripRows, true>(strip);
  multiply_rows<Format, kStripRows, false>(strip);
}

}  // namespace
}  // namespace gloam::kernels
