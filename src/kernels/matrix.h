// Views of raw memory, which are all that kernels know of tensors.
#pragma once

#include <cstdint>
#include <utility>

#include "base/range.h"

namespace gloam::kernels {

// Sums are always float32. All but the first two are read only, as frozen weights or their scales.
enum class Element : uint8_t {
  kFloat32,
  kBFloat16,
  kFloat16,
  kFloat8,    // e4m3
  kExponent,  // a byte e, for 2^(e - 127)
  kNibble,    // see kernels/nibbles.h
};

constexpr int64_t bytes_of(Element element) {
  if (element == Element::kFloat32) return 4;
  if (element == Element::kNibble) return 0;  // it has no address of its own
  return element == Element::kBFloat16 || element == Element::kFloat16 ? 2 : 1;
}

// How one axis of a float8 matrix runs through its blocks of scales.
struct ScaleAxis {
  int64_t block = 1;   // elements that share a scale
  int64_t origin = 0;  // the view's first element, counted from the start of the first block
  int64_t stride = 0;  // between the scales of neighbouring blocks

  // Of the scale of the view's element `index`.
  int64_t offset(int64_t index) const { return (origin + index) / block * stride; }
  // Where that element's block ends, in a view of `size` elements.
  int64_t block_end(int64_t index, int64_t size) const {
    return std::min(size, index + block - (origin + index) % block);
  }
  // Such a view, cut at the borders of the blocks.
  std::vector<Range> cut(int64_t size) const {
    std::vector<Range> parts;
    for (int64_t at = 0; at < size; at = parts.back().end) parts.push_back({at, block_end(at, size)});
    return parts;
  }
};

// One of the two strides is 1.
struct Matrix {
  void* data = nullptr;
  Element element = Element::kFloat32;
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t row_stride = 0;
  int64_t column_stride = 1;
  const float* scales = nullptr;  // float8 only: a value is its code times its block's scale
  ScaleAxis row_blocks{};
  ScaleAxis column_blocks{};

  void* address(int64_t row, int64_t column) const {
    return static_cast<char*>(data) + (row * row_stride + column * column_stride) * bytes_of(element);
  }

  Matrix block(Range row_range, Range column_range) const {
    Matrix part = *this;
    part.data = address(row_range.begin, column_range.begin);
    part.rows = row_range.size();
    part.columns = column_range.size();
    part.row_blocks.origin += row_range.begin;
    part.column_blocks.origin += column_range.begin;
    return part;
  }

  Matrix row_block(Range range) const { return block(range, {0, columns}); }
  Matrix column_block(Range range) const { return block({0, rows}, range); }

  Matrix transposed() const {
    Matrix turned = *this;
    std::swap(turned.rows, turned.columns);
    std::swap(turned.row_stride, turned.column_stride);
    std::swap(turned.row_blocks, turned.column_blocks);
    return turned;
  }
};

inline Matrix float_matrix(float* data, int64_t rows, int64_t columns, int64_t row_stride) {
  return {.data = data, .rows = rows, .columns = columns, .row_stride = row_stride};
}

// [tokens, heads, width], contiguous along the width.
struct Heads {
  void* data = nullptr;
  Element element = Element::kFloat32;
  int64_t tokens = 0;
  int64_t heads = 0;
  int64_t width = 0;
  int64_t token_stride = 0;
  int64_t head_stride = 0;

  // [tokens, width]
  Matrix head(int64_t index) const { return at(index * head_stride, tokens, token_stride); }
  // [heads, width]
  Matrix token(int64_t index) const { return at(index * token_stride, heads, head_stride); }

 private:
  Matrix at(int64_t offset, int64_t rows, int64_t stride) const {
    void* start = static_cast<char*>(data) + offset * bytes_of(element);
    return {.data = start, .element = element, .rows = rows, .columns = width, .row_stride = stride};
  }
};

}  // namespace gloam::kernels
