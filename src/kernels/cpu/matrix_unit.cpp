// LibTorch compiles a kernel for every shape and stride that it is called with, and keeps it for each thread. So
// the calls have few shapes: one or two tiles of rows, one whole panel, and a depth of whole tiles.
#include "kernels/cpu/matrix_unit.h"

namespace gloam::kernels {
namespace {

constexpr int64_t kTileWords = 16;
constexpr int64_t kTileRows = 16;

// `left` has whole tiles. The sums pass through a block of their own, whose stride is always the same.
void multiply_staged(const InRows& left, const Panels& right, const OutRows& out, Extent extent, Write write) {
  thread_local Scratch sums;
  const int64_t width = right.row_stride;
  const int64_t whole_rows = round_up(extent.rows, kTileRows);
  sums.reserve(whole_rows * width);
  const float* panel = right.data;
  for (int64_t column = 0; column < extent.columns; column += width, panel += right.panel_stride) {
    const int64_t columns = std::min(width, extent.columns - column);
    if (write == Write::kReplace || whole_rows > extent.rows || columns < width) {
      std::fill_n(sums.data(), whole_rows * width, 0.0F);
    }
    if (write == Write::kAdd) {
      simd().copy_float32({out.data + column, out.stride, sums.data(), width, extent.rows, columns});
    }
    matrix_unit().multiply(
        {{whole_rows, 2 * extent.depth, width}, left.data, 2 * left.stride, panel, width, sums.data(), width});
    simd().copy_float32({sums.data(), width, out.data + column, out.stride, extent.rows, columns});
  }
}

}  // namespace

MatrixUnit& matrix_unit() {
  static MatrixUnit unit;
  return unit;
}

void multiply_on_matrix_unit(const InRows& left, const Panels& right, const OutRows& out, Extent extent, Write write) {
  thread_local Scratch staged;
  const int64_t words = extent.depth / kTileWords * kTileWords;
  const int64_t stride = padded_stride(words);
  staged.reserve(kMatrixUnitRows * stride);
  for (int64_t row = 0; words > 0 && row < extent.rows; row += kMatrixUnitRows) {
    const int64_t rows = std::min(kMatrixUnitRows, extent.rows - row);
    if (left.step == 1) {
      simd().copy_float32({left.row(row), left.stride, staged.data(), stride, rows, words});
    } else {
      simd().transpose_float32({left.row(row), left.step, staged.data(), stride, words, rows});
    }
    std::fill(staged.data() + rows * stride, staged.data() + round_up(rows, kTileRows) * stride, 0.0F);
    multiply_staged({staged.data(), stride}, right, {out.row(row), out.stride}, {rows, words, extent.columns}, write);
  }
  if (words == extent.depth) return;
  Panels rest = right;
  rest.data += words * right.row_stride;
  multiply_tiles({left.data + words * left.step, left.stride, left.step}, rest, out,
                 {extent.rows, extent.depth - words, extent.columns}, words > 0 ? Write::kAdd : write);
}

}  // namespace gloam::kernels
