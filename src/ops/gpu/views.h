// Tensors as the raw views that GPU kernels take. A view does not keep its tensor alive.
#pragma once

#include "kernels/cuda/problem.h"
#include "tensor/tensor.h"

namespace gloam::ops {

// Whether each of its rows is contiguous, and starts at a multiple of 16 bytes.
inline bool has_aligned_rows(const Tensor& tensor) {
  constexpr int64_t kAlignment = 16;
  bool aligned = tensor.stride(-1) == 1 && reinterpret_cast<uintptr_t>(tensor.const_data_ptr()) % kAlignment == 0;
  for (int64_t dimension = 0; dimension + 1 < tensor.dim(); ++dimension) {
    aligned = aligned && tensor.stride(dimension) * tensor.element_size() % kAlignment == 0;
  }
  return aligned;
}

// The tensor itself if that holds, and otherwise a copy.
inline Tensor aligned_rows(const Tensor& tensor) {
  return has_aligned_rows(tensor) ? tensor : tensor.clone(at::MemoryFormat::Contiguous);
}

// The matrices' columns, one after another. That is a view if they already lie so, and otherwise a copy.
inline Tensor side_by_side(const Tensors& matrices) {
  const Tensor& first = matrices.front();
  int64_t width = 0;
  for (const Tensor& matrix : matrices) {
    if (!matrix.is_alias_of(first) || matrix.strides() != first.strides() ||
        matrix.storage_offset() != first.storage_offset() + width * first.stride(1)) {
      return at::cat(matrices, 1);
    }
    width += matrix.size(1);
  }
  return first.as_strided({first.size(0), width}, first.strides());
}

// These three give null for an undefined tensor.

template <typename Value>
Value* device_data(const Tensor& tensor) {
  return tensor.defined() ? static_cast<Value*>(tensor.data_ptr()) : nullptr;
}

template <typename Value>
kernels::cuda::RowsOf<Value> device_rows(const Tensor& tensor) {
  if (!tensor.defined()) return {};
  return {device_data<Value>(tensor), tensor.stride(0)};
}

template <typename Value>
kernels::cuda::HeadsOf<Value> device_heads(const Tensor& tensor) {
  if (!tensor.defined()) return {};
  return {device_data<Value>(tensor), tensor.stride(0), tensor.stride(1)};
}

}  // namespace gloam::ops
