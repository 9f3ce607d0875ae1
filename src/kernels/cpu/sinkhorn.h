// Sinkhorn's iterations on many small matrices at once.
#pragma once

#include <cstdint>

namespace gloam::kernels {

// Arrays are [streams, streams, tokens], float32 and contiguous. Normalisation i divides by the sums along dimension
// i % 2, plus epsilon.
struct Sinkhorn {
  const float* matrices;
  int64_t streams;
  int64_t tokens;
  int64_t normalisations;
  float epsilon;
};

void sinkhorn(const Sinkhorn& problem, float* out);
void sinkhorn_backward(const Sinkhorn& problem, const float* out_gradient, float* gradient);

}  // namespace gloam::kernels
