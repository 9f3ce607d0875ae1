// Single-threaded building blocks: moving matrices in and out of float32, and multiplying what is already there.
#pragma once

#include "kernels/cpu/lookahead.h"
#include "kernels/cpu/scratch.h"
#include "kernels/cpu/simd.h"
#include "kernels/matrix.h"

namespace gloam::kernels {

// The stride for float32 rows of this width: an odd number of cache lines, so that they spread over all cache sets.
constexpr int64_t padded_stride(int64_t width) {
  return static_cast<int64_t>(static_cast<uint64_t>(ceil_div(width, kPadding)) | 1U) * kPadding;
}

// Copies a matrix with contiguous rows into float32 rows `stride` apart.
void read_rows(const Matrix& from, float* to, int64_t stride);

// The same into bfloat16 rows.
void read_rows(const Matrix& from, uint16_t* to, int64_t stride);

// From float32 rows into float32 or bfloat16.
void write_rows(const float* from, int64_t stride, const Matrix& to);

// Room for a right operand in the layout that is read fastest, with zeros in its padding.
Panels reserve_panels(int64_t depth, int64_t columns, Scratch& storage);

// Copies any matrix into that layout.
Panels pack_panels(const Matrix& matrix, Scratch& storage);

// Panels that have just been packed into `storage`, in the layout for a narrow operand if they are one. That changes
// the order of the sums. The left operand's step must be 1.
Panels folded_if_narrow(Panels panels, int64_t depth, Scratch& storage);

// Float32 rows: row i starts at data + (index ? index[i] : i) * stride, and its elements are `step` apart.
// Unless that is 1, they are the columns of a matrix, and the stride is 1.
template <typename Float>
struct RowsOf {
  Float* data;
  int64_t stride;
  int64_t step = 1;
  const int32_t* index = nullptr;

  Float* row(int64_t i) const { return data + (index != nullptr ? index[i] : i) * stride; }
};
using InRows = RowsOf<const float>;
using OutRows = RowsOf<float>;  // its step is 1

// Any matrix as float32 rows: in place if it is that already, and otherwise copied into `storage`.
InRows as_float32(const Matrix& matrix, Scratch& storage);

// Padded float32 rows as a right operand, read where they lie.
inline Panels unpacked(const InRows& rows) { return {rows.data, rows.stride, simd().panel_width, rows.index}; }

struct Extent {
  int64_t rows;
  int64_t depth;
  int64_t columns;
};

enum class Write : uint8_t { kReplace, kAdd };

// out = left [rows, depth] times right [depth, columns], plus the addends if they are given
void multiply_tiles(const InRows& left, const Panels& right, const OutRows* addends, const OutRows& out, Extent extent,
                    Lookahead* ahead);

inline void multiply_tiles(const InRows& left, const Panels& right, const OutRows& out, Extent extent, Write write,
                           Lookahead* ahead = nullptr) {
  multiply_tiles(left, right, write == Write::kAdd ? &out : nullptr, out, extent, ahead);
}

}  // namespace gloam::kernels
