// Rounding a float32 matrix to four bits, on the host, in the forms that compressed-tensors has.
#pragma once

#include "tensor/stored.h"

namespace gloam::ops {

// These two round to the nearest. The first is symmetric, with bfloat16 scales.
Stored to_int4(const Tensor& matrix, int64_t group_size);
// `peak` is the largest magnitude of all matrices that are to share their outer scale.
Stored to_nvfp4(const Tensor& matrix, int64_t group_size, float peak);

// Stochastically, under the scales of `like`, which has one of those forms or ModelOpt's. Where the matrix is close to
// that one, few codes change.
Stored with_scales_of(const Stored& like, const Tensor& matrix, uint64_t key);

}  // namespace gloam::ops
