// Sums and activations along a row.
#pragma once

#include "kernels/cpu/simd.h"
#include "kernels/cpu/simd/vector.h"

namespace gloam::kernels {
namespace {

inline float dot(const float* a, const float* b, int64_t count) {
  Floats sums{};
  for_vectors(count, [&](int64_t at, int64_t lanes) { sums += load(a + at, lanes) * load(b + at, lanes); });
  return sum_of_lanes(sums);
}

inline void dots(const float* a, const float* const* rows, int64_t count, float* out) {
  Floats sums[kDotRows] = {};
  for_vectors(count, [&](int64_t at, int64_t lanes) {
#pragma GCC unroll 8
    for (int64_t row = 0; row < kDotRows; ++row) sums[row] += load(a + at, lanes) * load(rows[row] + at, lanes);
  });
#pragma GCC unroll 8
  for (int64_t row = 0; row < kDotRows; ++row) out[row] = sum_of_lanes(sums[row]);
}

inline void weighted_relu_sum(const float* rows, int64_t stride, const float* weights, int64_t row_count, float* out,
                              int64_t count) {
  for_vectors(count, [&](int64_t at, int64_t lanes) {
    Floats sum{};
    for (int64_t row = 0; row < row_count; ++row) {
      sum += maximum(Floats{}, load(rows + row * stride + at, lanes)) * weights[row];
    }
    store(sum, out + at, lanes);
  });
}

GLOAM_INLINE Floats sigmoid(Floats x) { return 1.0F / (1.0F + exponential(-x)); }

inline void swiglu(const float* gate, const float* up, float factor, float* out, int64_t count) {
  for_vectors(count, [&](int64_t at, int64_t lanes) {
    const Floats x = load(gate + at, lanes);
    store(x * sigmoid(x) * load(up + at, lanes) * factor, out + at, lanes);
  });
}

inline float swiglu_gradient(const float* gate, const float* up, float factor, const float* out_gradient,
                             float* gate_gradient, float* up_gradient, int64_t count) {
  Floats factor_gradient{};
  for_vectors(count, [&](int64_t at, int64_t lanes) {
    const Floats x = load(gate + at, lanes);
    const Floats linear = load(up + at, lanes);
    const Floats incoming = load(out_gradient + at, lanes);
    const Floats open = sigmoid(x);
    const Floats silu = x * open;
    store(incoming * factor * linear * (open + silu * (1.0F - open)), gate_gradient + at, lanes);
    store(incoming * factor * silu, up_gradient + at, lanes);
    factor_gradient += incoming * silu * linear;
  });
  return sum_of_lanes(factor_gradient);
}

}  // namespace
}  // namespace gloam::kernels
