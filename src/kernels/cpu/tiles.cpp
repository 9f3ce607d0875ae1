#include "kernels/cpu/tiles.h"

#include <algorithm>
#include <array>
#include <bit>

#include "base/error.h"
#include "kernels/cpu/precision/nibbles.h"

namespace gloam::kernels {
namespace {

// Block by block, each with its own scale.
template <typename To>
void read_float8(const Matrix& from, To* to, int64_t stride, void (*convert)(const Copy&, float scale)) {
  for (int64_t row = 0, row_end = 0; row < from.rows; row = row_end) {
    row_end = from.row_blocks.block_end(row, from.rows);
    const float* scales = from.scales + from.row_blocks.offset(row);
    for (int64_t column = 0, column_end = 0; column < from.columns; column = column_end) {
      column_end = from.column_blocks.block_end(column, from.columns);
      convert({from.address(row, column), from.row_stride, to + row * stride + column, stride, row_end - row,
               column_end - column},
              scales[from.column_blocks.offset(column)]);
    }
  }
}

void read_exponents(const Matrix& from, float* to, int64_t stride) {
  for (int64_t row = 0; row < from.rows; ++row) {
    const auto* exponents = static_cast<const uint8_t*>(from.address(row, 0));
    for (int64_t column = 0; column < from.columns; ++column) {
      to[row * stride + column] = std::bit_cast<float>(std::max(uint32_t{exponents[column]} << 23U, 1U << 22U));
    }
  }
}

// as_float32, for a matrix with contiguous rows.
InRows rows_as_float32(const Matrix& matrix, Scratch& storage) {
  if (matrix.element == Element::kFloat32) return {static_cast<const float*>(matrix.data), matrix.row_stride};
  const int64_t stride = padded_stride(matrix.columns);
  float* rows = storage.reserve(matrix.rows * stride);
  read_rows(matrix, rows, stride);
  return {rows, stride};
}

// Like read_rows, for a matrix with contiguous columns.
void read_columns(const Matrix& from, float* to, int64_t stride) {
  thread_local std::array<Scratch, 2> converted;  // a 4-bit matrix may read its scales through here
  const InRows columns = rows_as_float32(from.transposed(), converted.at(from.element == Element::kNibble ? 1 : 0));
  simd().transpose_float32({columns.data, columns.stride, to, stride, from.columns, from.rows});
}

}  // namespace

void read_rows(const Matrix& from, float* to, int64_t stride) {
  const Copy copy{from.data, from.row_stride, to, stride, from.rows, from.columns};
  switch (from.element) {
    case Element::kFloat32: return simd().copy_float32(copy);
    case Element::kBFloat16: return simd().widen_bfloat16(copy);
    case Element::kFloat16: return simd().widen_float16(copy);
    case Element::kFloat8: return read_float8(from, to, stride, simd().widen_float8);
    case Element::kExponent: return read_exponents(from, to, stride);
    case Element::kNibble: return read_nibbles(from, to, stride);
  }
}

void read_rows(const Matrix& from, uint16_t* to, int64_t stride) {
  thread_local Scratch widened;
  if (from.element == Element::kFloat8) return read_float8(from, to, stride, simd().float8_to_bfloat16);
  if (from.element == Element::kBFloat16) {
    for (int64_t row = 0; row < from.rows; ++row) {
      std::copy_n(static_cast<const uint16_t*>(from.address(row, 0)), from.columns, to + row * stride);
    }
    return;
  }
  const InRows rows = rows_as_float32(from, widened);
  simd().round_to_bfloat16({rows.data, rows.stride, to, stride, from.rows, from.columns});
}

InRows as_float32(const Matrix& matrix, Scratch& storage) {
  if (matrix.column_stride == 1) return rows_as_float32(matrix, storage);
  const int64_t stride = padded_stride(matrix.columns);
  float* rows = storage.reserve(matrix.rows * stride);
  read_columns(matrix, rows, stride);
  return {rows, stride};
}

void write_rows(const float* from, int64_t stride, const Matrix& to) {
  require(to.element == Element::kFloat32 || to.element == Element::kBFloat16,
          "the CPU kernels write only float32 and bfloat16");
  const Copy copy{from, stride, to.data, to.row_stride, to.rows, to.columns};
  (to.element == Element::kFloat32 ? simd().copy_float32 : simd().round_to_bfloat16)(copy);
}

Panels reserve_panels(int64_t depth, int64_t columns, Scratch& storage) {
  const int64_t width = std::min(simd().panel_width, round_up(columns, kPadding));
  const int64_t panel_size = depth * width;
  const int64_t panels = ceil_div(round_up(columns, kPadding), width);  // a panel may be narrower than the padding
  float* packed = storage.reserve(panels * panel_size + (kFoldedSteps - 1) * kPadding);
  // The padding is multiplied too. Left as it was, it could hold subnormal numbers, which are slow.
  std::fill(packed + columns / width * panel_size, packed + panels * panel_size, 0.0F);
  return {packed, width, panel_size, nullptr};
}

Panels pack_panels(const Matrix& matrix, Scratch& storage) {
  thread_local Scratch converted;
  const Panels panels = reserve_panels(matrix.rows, matrix.columns, storage);
  const int64_t width = panels.row_stride;
  if (matrix.column_stride != 1) {
    float* panel = storage.data();
    for (int64_t column = 0; column < matrix.columns; column += width, panel += panels.panel_stride) {
      read_columns(matrix.column_block({column, std::min(column + width, matrix.columns)}), panel, width);
    }
    return panels;
  }
  constexpr int64_t kRowsAtOnce = 8;  // few enough for the prefetcher to follow each
  for (int64_t row = 0; row < matrix.rows; row += kRowsAtOnce) {
    const int64_t count = std::min(kRowsAtOnce, matrix.rows - row);
    const InRows rows = as_float32(matrix.row_block({row, row + count}), converted);
    simd().copy_to_panels({rows.data, rows.stride, storage.data() + row * width, width, count, matrix.columns},
                          panels.panel_stride);
  }
  return panels;
}

Panels folded_if_narrow(Panels panels, int64_t depth, Scratch& storage) {
  panels.folded = panels.row_stride == kPadding && simd().fold_panel != nullptr;
  if (panels.folded) simd().fold_panel(storage.data(), depth);
  return panels;
}

void multiply_tiles(const InRows& left, const Panels& right, const OutRows* addends, const OutRows& out, Extent extent,
                    Lookahead* ahead) {
  Pieces nothing;
  const Tiles& tiles = right.paired ? simd().paired_tiles : simd().tiles;
  auto multiply_strip = right.folded ? tiles.multiply_folded_strip : tiles.multiply_strip;
  if (right.rows != nullptr) multiply_strip = tiles.multiply_gathered_strip;
  Strip strip{.rows = 0,
              .depth = extent.depth,
              .columns = extent.columns,
              .left = {},
              .left_step = left.step,
              .right = right,
              .out = {},
              .addends = {},
              .has_addends = addends != nullptr,
              .ahead = ahead != nullptr ? ahead->pieces() : &nothing};
  for (int64_t row = 0; row < extent.rows; row += strip.rows) {
    // The last rows are shared out evenly, because a strip of one or two cannot keep the multipliers busy.
    const int64_t remaining = extent.rows - row;
    strip.rows = remaining > 3 * kStripRows ? kStripRows : ceil_div(remaining, ceil_div(remaining, kStripRows));
    for (int64_t i = 0; i < strip.rows; ++i) {
      strip.left[i] = left.row(row + i);
      strip.out[i] = out.row(row + i);
      strip.addends[i] = addends != nullptr ? addends->row(row + i) : strip.out[i];
    }
    multiply_strip(strip);
  }
}

}  // namespace gloam::kernels
