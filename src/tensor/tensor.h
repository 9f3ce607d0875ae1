// ATen, and the few words for tensors that all torch-facing folders share.
#pragma once

#include <ATen/ATen.h>
#include <ATen/core/grad_mode.h>

#include <vector>

#include "base/range.h"

namespace gloam {

using at::Tensor;
using Tensors = std::vector<Tensor>;
using Shape = std::vector<int64_t>;

inline Tensor slice_of(const Tensor& tensor, int64_t dimension, Range range) {
  return tensor.narrow(dimension, range.begin, range.size());
}

inline Tensor rows_of(const Tensor& tensor, Range rows) { return slice_of(tensor, 0, rows); }

inline at::TensorOptions float32_like(const Tensor& tensor) { return tensor.options().dtype(at::kFloat); }

// Through pinned memory, since a copy from any other may wait for the work that is queued on the device.
inline Tensor upload(const Tensor& table, at::Device device) {
  return device.is_cpu() ? table : table.pin_memory().to(device, table.scalar_type(), /*non_blocking=*/true);
}

inline Tensor index_tensor(const std::vector<int64_t>& values, at::Device device = at::kCPU,
                           at::ScalarType type = at::kLong) {
  return upload(at::tensor(at::IntArrayRef(values)).to(type), device);
}

inline std::vector<int64_t> to_vector(const Tensor& integers) {
  const Tensor host = integers.to(at::kCPU, at::kLong).contiguous();
  return {host.const_data_ptr<int64_t>(), host.const_data_ptr<int64_t>() + host.numel()};
}

// `shape` with one extent replaced.
inline Shape resized(at::IntArrayRef shape, int64_t dimension, int64_t size) {
  Shape result = shape.vec();
  result.at(dimension) = size;
  return result;
}

}  // namespace gloam
