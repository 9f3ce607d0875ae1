#pragma once

#include "formats/tensor.h"

namespace gloam::ops {

// silu(bias + the sum over taps j of weight[:, j] * x[sources[t, j]]) for each token t, where a source of -1 adds
// nothing. x: [rows, channels]. sources: [tokens, taps], int64. weight: [channels, taps]. bias: [channels], or
// undefined.
Tensor short_convolution(const Tensor& x, const Tensor& sources, const Tensor& weight, const Tensor& bias);

}  // namespace gloam::ops
