// The register tile of every matmul.
#pragma once

#if defined(__AVX512F__) || defined(__AVX512BF16__)
#include <immintrin.h>
#endif

#include "kernels/cpu/simd.h"
#include "kernels/cpu/simd/vector.h"

namespace gloam::kernels {
namespace {

constexpr int64_t kUnrolledSteps = 4;

// Pieces that are asked for faster than memory gives them hold up the tile's own loads. A narrow tile's steps are
// short.
constexpr int64_t kStepsPerPiece = kTileVectors == 2 ? 16 : 4;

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

// One step of the depth: a column of the left operand, which is left(row), times a row of the right one.
template <typename Format, int64_t Rows, int64_t Vectors, typename Left>
GLOAM_INLINE void add_products(Floats (&sums)[Rows][Vectors], const Left& left, const Floats (&right)[Vectors]) {
#pragma GCC unroll 6
  for (int64_t row = 0; row < Rows; ++row) {
    const Floats factor = Format::broadcast(left(row));
#pragma GCC unroll 4
    for (int64_t vector = 0; vector < Vectors; ++vector) {
      sums[row][vector] = Format::multiply_add(sums[row][vector], factor, right[vector]);
    }
  }
}

template <typename Format, int64_t Rows, int64_t Vectors, typename Left>
GLOAM_INLINE void add_step(Floats (&sums)[Rows][Vectors], const Left& left, const float* right_row) {
  Floats right[Vectors];
#pragma GCC unroll 4
  for (int64_t vector = 0; vector < Vectors; ++vector) right[vector] = load(right_row + vector * kLanes);
  add_products<Format>(sums, left, right);
}

GLOAM_INLINE void fetch_piece(Pieces& ahead) {
  if (ahead.next == ahead.end) return;
  const uintptr_t piece = *ahead.next++;
#pragma GCC unroll 4
  for (uintptr_t at = 0; at < kPieceBytes; at += kLineBytes) {
    __builtin_prefetch(same_bits<const void*>(piece + at), 0, 2);
  }
}

// Calls step(k) for each step of the depth. Unrolling leaves fewer instructions beside the multiplications.
template <typename Step>
GLOAM_INLINE void for_steps(const Strip& strip, const Step& step) {
  const int64_t depth = strip.depth;
  Pieces ahead = *strip.ahead;
  int64_t k = 0;
#pragma GCC unroll 1
  for (; k + kUnrolledSteps <= depth; k += kUnrolledSteps) {
    if (k % kStepsPerPiece == 0) fetch_piece(ahead);
#pragma GCC unroll 4
    for (int64_t at = k; at < k + kUnrolledSteps; ++at) step(at);
  }
#pragma GCC unroll 1
  for (; k < depth; ++k) step(k);
  strip.ahead->next = ahead.next;
}

// Returns the pointer, and moves it on. Could the compiler see the sum, it would keep a pointer for each unrolled step,
// for which there are too few registers.
GLOAM_INLINE const float* take(const float*& pointer, int64_t stride) {
  const float* taken = pointer;
  pointer += stride;
  asm("" : "+r"(pointer));  // NOLINT(hicpp-no-assembler)
  return taken;
}

// right_row(k) is called for each step in turn.
template <typename Format, int64_t Rows, int64_t Vectors, typename RightRow>
GLOAM_INLINE void add_all_steps(Floats (&sums)[Rows][Vectors], const Strip& strip, const RightRow& right_row) {
  if (const int64_t left_step = strip.left_step; left_step != 1) {
    const float* next = strip.left[0];
    return for_steps(strip, [&](int64_t k) GLOAM_INLINE_LAMBDA {
      add_step<Format>(sums, [column = take(next, left_step)](int64_t row) { return column + row; }, right_row(k));
    });
  }
  const float* left[Rows];
#pragma GCC unroll 6
  for (int64_t row = 0; row < Rows; ++row) left[row] = strip.left[row];
  for_steps(strip, [&](int64_t k) GLOAM_INLINE_LAMBDA {
    add_step<Format>(sums, [&](int64_t row) { return left[row] + k; }, right_row(k));
  });
}

template <typename Format, bool Gathered, int64_t Rows, int64_t Vectors>
GLOAM_INLINE void add_panel(Floats (&sums)[Rows][Vectors], const Strip& strip, const float* panel) {
  const int64_t stride = strip.right.row_stride;
  if constexpr (Gathered) {
    add_all_steps<Format>(sums, strip, [=, rows = strip.right.rows](int64_t k) { return panel + rows[k] * stride; });
  } else if (Rows + 1 >= kStripRows && Vectors == kTileVectors && stride == kPanelWidth) {
    add_all_steps<Format>(sums, strip, [=](int64_t k) { return panel + k * kPanelWidth; });
  } else {
    add_all_steps<Format>(sums, strip, [&](int64_t /*k*/) { return take(panel, stride); });
  }
}

// One panel of a strip. Its last vector holds `last_lanes` columns.
template <typename Format, int64_t Rows, int64_t Vectors, bool Gathered>
GLOAM_INLINE void multiply_tile(const Strip& strip, const float* panel, int64_t column, int64_t last_lanes) {
  Floats sums[Rows][Vectors] = {};
#pragma GCC unroll 6
  for (int64_t row = 0; row < Rows; ++row) {
    for (int64_t at = column; at < column + Vectors * kLanes; at += kPadding) {
      __builtin_prefetch(strip.addends[row] + at);
      __builtin_prefetch(strip.out[row] + at, 1);
    }
  }
  add_panel<Format, Gathered>(sums, strip, panel);

  const bool has_addends = strip.has_addends;
#pragma GCC unroll 6
  for (int64_t row = 0; row < Rows; ++row) {
    const float* addend = strip.addends[row] + column;
    float* out = strip.out[row] + column;
#pragma GCC unroll 4
    for (int64_t vector = 0; vector < Vectors; ++vector) {
      const int64_t lanes = vector + 1 == Vectors ? last_lanes : kLanes;
      const Floats sum = sums[row][vector];
      store(has_addends ? load(addend + vector * kLanes, lanes) + sum : sum, out + vector * kLanes, lanes);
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

template <typename Format, bool Gathered = false, int64_t Rows = kStripRows>
void multiply_strip(const Strip& strip) {
  if constexpr (Rows > 1) {
    if (strip.rows < Rows) return multiply_strip<Format, Gathered, Rows - 1>(strip);
  }
  const float* panel = strip.right.data;
  int64_t column = 0;
  for (; column + kPanelWidth <= strip.columns; column += kPanelWidth, panel += strip.right.panel_stride) {
    multiply_tile<Format, Rows, kTileVectors, Gathered>(strip, panel, column, kLanes);
  }
  if (column < strip.columns) multiply_edge<Format, Rows, kTileVectors, Gathered>(strip, panel, column);
}

}  // namespace
}  // namespace gloam::kernels
