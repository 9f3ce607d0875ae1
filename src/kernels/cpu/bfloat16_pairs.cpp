#include "kernels/cpu/bfloat16_pairs.h"

#include <algorithm>
#include <bit>

namespace gloam::kernels {
namespace {

// A copy of a matrix with contiguous rows, each of which starts a word and fills its last.
Matrix rounded(const Matrix& matrix, Scratch& storage) {
  const int64_t stride = 2 * padded_stride(ceil_div(matrix.columns, 2));
  void* words = storage.reserve(matrix.rows * stride / 2);
  auto* values = static_cast<uint16_t*>(words);
  read_rows(matrix, values, stride);
  if (matrix.columns % 2 != 0) {
    for (int64_t row = 0; row < matrix.rows; ++row) values[row * stride + matrix.columns] = 0;
  }
  return {words, Element::kBFloat16, matrix.rows, matrix.columns, stride};
}

// [rows, depth / 2] words, from a matrix that is contiguous along the depth.
InRows pair_columns(const Matrix& matrix, Scratch& storage) {
  const bool whole_words = matrix.element == Element::kBFloat16 && matrix.columns % 2 == 0 &&
                           matrix.row_stride % 2 == 0 && std::bit_cast<uintptr_t>(matrix.data) % sizeof(float) == 0;
  const Matrix rows = whole_words ? matrix : rounded(matrix, storage);
  return {static_cast<const float*>(rows.data), rows.row_stride / 2};
}

// Writes [depth / 2, columns] words in panels, from a matrix that is contiguous across the depth.
void pair_rows(const Matrix& matrix, float* to, int64_t panel_width, int64_t row_stride, int64_t panel_stride) {
  thread_local Scratch converted;
  // Few enough for the prefetcher to follow each, unless they lie close together.
  const int64_t rows_at_once = matrix.row_stride <= simd().panel_width ? 128 : 8;
  for (int64_t row = 0; row < matrix.rows; row += rows_at_once) {
    const Matrix part = matrix.row_block({row, std::min(row + rows_at_once, matrix.rows)});
    const Matrix rows = part.element == Element::kBFloat16 ? part : rounded(part, converted);
    for (int64_t column = 0; column < rows.columns; column += panel_width) {
      void* panel = to + column / panel_width * panel_stride + row / 2 * row_stride;
      simd().pair_bfloat16_rows({rows.address(0, column), rows.row_stride, panel, row_stride, rows.rows,
                                 std::min(panel_width, rows.columns - column)});
    }
  }
}

}  // namespace

InRows as_pairs(const Matrix& matrix, Scratch& storage) {
  if (matrix.column_stride == 1) return pair_columns(matrix, storage);
  const int64_t step = padded_stride(matrix.rows);
  float* words = storage.reserve(ceil_div(matrix.columns, 2) * step);
  pair_rows(matrix.transposed(), words, matrix.rows, step, 0);
  return {words, 1, step};
}

Panels pack_paired_panels(const Matrix& matrix, Scratch& storage) {
  thread_local Scratch converted;
  const int64_t depth = ceil_div(matrix.rows, 2);
  Panels panels = reserve_panels(depth, matrix.columns, storage);
  panels.paired = true;
  const int64_t width = panels.row_stride;
  if (matrix.column_stride == 1) {
    pair_rows(matrix, storage.data(), width, width, panels.panel_stride);
    return panels;
  }
  for (int64_t column = 0; column < matrix.columns; column += width) {
    void* panel = storage.data() + column / width * panels.panel_stride;
    const Matrix part = matrix.column_block({column, std::min(column + width, matrix.columns)}).transposed();
    const InRows words = pair_columns(part, converted);
    simd().transpose_float32({words.data, words.stride, panel, width, part.rows, depth});
  }
  return panels;
}

}  // namespace gloam::kernels
