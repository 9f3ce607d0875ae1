// Tensors as the raw views that kernels take. A view does not keep its tensor alive.
#pragma once

#include <list>

#include "tensor/stored.h"

namespace gloam::ops {

// The tensor itself if its last dimension is contiguous, as kernels need, and otherwise a copy.
Tensor with_contiguous_rows(const Tensor& tensor);

kernels::Matrix matrix_view(const Stored& matrix);  // but not of nibbles
kernels::Nibbles nibbles_view(const Stored& matrix);
// Of any matrix. If it has nibbles, the view points into `described`.
kernels::Matrix matrix_view(const Stored& matrix, std::list<kernels::Nibbles>& described);
kernels::Heads heads_view(const Tensor& tensor);

// Null for an undefined tensor.
inline float* float_data(const Tensor& tensor) { return tensor.defined() ? tensor.data_ptr<float>() : nullptr; }

}  // namespace gloam::ops
