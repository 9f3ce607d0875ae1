// The short causal convolution before a recurrence, with its SiLU. Each channel has its own taps.
#pragma once

#include "kernels/matrix.h"

namespace gloam::kernels {

// out[t] = silu(filter[taps] + the sum over j < taps of filter[j] * x[sources[t, j]]), where a source of -1 adds
// nothing
struct Convolution {
  Matrix x;                // [rows, channels]
  const int64_t* sources;  // [tokens, taps]
  Matrix filter;           // [taps + 1, channels], float32: the last row is the bias
  Matrix out;              // [tokens, channels]
};

void convolve(const Convolution& problem);

// `problem.out` holds the output's gradient. The two results are float32. The filter's is added to, unless it has no
// data.
void convolve_backward(const Convolution& problem, const Matrix& x_gradient, const Matrix& filter_gradient);

}  // namespace gloam::kernels
