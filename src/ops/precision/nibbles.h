// Rounding a float32 matrix to four bits, on the host, in the forms that compressed-tensors has. With a `key` that is
// stochastic, under scales that clip nothing. Without one it is to the nearest.
#pragma once

#include "tensor/stored.h"

namespace gloam::ops {

// Symmetric, with bfloat16 scales.
Stored to_int4(const Tensor& matrix, int64_t group_size, std::optional<uint64_t> key = std::nullopt);

// `peak` is the largest magnitude of all matrices that are to share their outer scale.
Stored to_nvfp4(const Tensor& matrix, int64_t group_size, float peak, std::optional<uint64_t> key = std::nullopt);

}  // namespace gloam::ops
