#pragma once

#include "ops/backend.h"
#include "tensor/tensor.h"

namespace gloam::ops {

// silu(bias + the sum over taps j of weight[:, j] * x[sources[t, j]]) for each token t, where a source of -1 adds
// nothing. x: [rows, channels]. weight: [channels, taps]. bias: [channels], or undefined. sources: [tokens, taps],
// int64, on the host. The GPU's kernel needs different tokens to have different sources at each tap.
Tensor short_convolution(const Backend& backend, const Tensor& x, const Tensor& sources, const Tensor& weight,
                         const Tensor& bias);

}  // namespace gloam::ops
