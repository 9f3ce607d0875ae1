#pragma once

#include "kernels/cpu/tiles.h"

namespace gloam::kernels {

// The rows of a matrix as float32, one at a time: in place if they are that already, and otherwise through a buffer.
class FloatRows {
 public:
  explicit FloatRows(const Matrix& matrix)
      : matrix_(matrix),
        buffer_(matrix.element == Element::kFloat32 ? nullptr : storage_.reserve(matrix.columns + 1)) {}

  const float* read(int64_t row) {
    if (buffer_ != nullptr) read_rows(matrix_.row_block({row, row + 1}), buffer_, 0);
    return slot(row);
  }

  // Where to compute a row, which `commit` then stores.
  float* slot(int64_t row) const { return buffer_ != nullptr ? buffer_ : static_cast<float*>(matrix_.address(row, 0)); }

  void commit(int64_t row) const {
    if (buffer_ != nullptr) write_rows(buffer_, 0, matrix_.row_block({row, row + 1}));
  }

 private:
  Matrix matrix_;
  Scratch storage_;
  float* buffer_;
};

}  // namespace gloam::kernels
