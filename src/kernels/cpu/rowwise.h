// Kernels that make one pass over each row. They compute in float32 and round once. Rows are contiguous.
#pragma once

#include "kernels/matrix.h"

namespace gloam::kernels {

// out = weight * x / sqrt(mean(x^2) + epsilon)
void rms_norm(const Matrix& x, const float* weight, float epsilon, const Matrix& out);

// The weight's gradient comes as one partial sum for every kNormBlockRows rows, or is skipped for a null pointer.
inline constexpr int64_t kNormBlockRows = 32;
void rms_norm_backward(const Matrix& x, const float* weight, float epsilon, const Matrix& out_gradient,
                       const Matrix& x_gradient, float* weight_gradients);

// out = factors[row] * silu(min(gate, limit)) * clamp(up, -limit, limit), where null factors are 1.
void swiglu(const Matrix& gate, const Matrix& up, const float* factors, float limit, const Matrix& out);
void swiglu_backward(const Matrix& gate, const Matrix& up, const float* factors, float limit,
                     const Matrix& out_gradient, const Matrix& gate_gradient, const Matrix& up_gradient,
                     float* factor_gradients);

// out = factor * sigmoid((x + offsets) * rates) * values. Null rows, and values without columns, are left out.
struct Gate {
  Matrix x;
  const float* offsets;
  const float* rates;
  float factor;
  Matrix values;
};
void gate(const Gate& terms, const Matrix& out);
void gate_backward(const Gate& terms, const Matrix& out_gradient, const Matrix& x_gradient,
                   const Matrix& value_gradient);

// Turns pair i of each head by its token's angle i, and copies the other channels.
struct Rotation {
  const float* cosines;  // [tokens, pairs]
  const float* sines;
  int64_t pairs;
  int64_t first_channel;
  bool interleaved;  // pair i is channels (2i, 2i + 1), and otherwise (i, i + pairs)
  bool inverse;
};
void rotate(const Heads& x, const Rotation& rotation, const Heads& out);

// out[i] = the sum of x[sources[i * count + j]] over j < count, in that order. Null sources count from 0.
void sum_rows(const Matrix& x, const int64_t* sources, int64_t count, const Matrix& out);

// The two passes of a softmax over float32 logits: log_sums[row] and the largest logits, and then logits = exp(logits -
// log_sums[row]).
void log_sum_exp(const Matrix& logits, float* log_sums, float* peaks);
void exponentiate(const Matrix& logits, const float* log_sums);

}  // namespace gloam::kernels
