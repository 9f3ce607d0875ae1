// LibTorch compiles a kernel for every shape and stride that it is called with, and keeps it. So the calls have few
// shapes: at most kMatrixUnitRows rows, one panel, and a depth of whole tiles.
#include "kernels/cpu/matrix_unit.h"

namespace gloam::kernels {
namespace {

constexpr int64_t kTileWords = 16;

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
    const float* panel = right.data;
    for (int64_t column = 0; column < extent.columns; column += right.row_stride, panel += right.panel_stride) {
      matrix_unit().multiply({{rows, 2 * words, std::min(right.row_stride, extent.columns - column)},
                              staged.data(),
                              2 * stride,
                              panel,
                              right.row_stride,
                              out.row(row) + column,
                              out.stride,
                              write == Write::kAdd});
    }
  }
  if (words == extent.depth) return;
  Panels rest = right;
  rest.data += words * right.row_stride;
  multiply_tiles({left.data + words * left.step, left.stride, left.step}, rest, out,
                 {extent.rows, extent.depth - words, extent.columns}, words > 0 ? Write::kAdd : write);
}

}  // namespace gloam::kernels
