// Operations on each token by itself. They compute in float32, and round once to the type of their input.
#pragma once

#include "ops/backend.h"
#include "tensor/tensor.h"

namespace gloam::ops {

// x: [tokens, width]. weight: [width].
Tensor rms_norm(const Backend& backend, const Tensor& x, const Tensor& weight, double epsilon);

// silu(min(gate, limit)) * clamp(up, -limit, limit) for [tokens, width], each row times its float32 factor if there are
// any.
Tensor swiglu(const Backend& backend, const Tensor& gate, const Tensor& up, const Tensor& factors = {},
              double limit = INFINITY);

// factor * sigmoid((x + offsets) * rates) * values, in the given type. x and values: [tokens, width]. offsets and
// rates: [width], float32, with no rate of 0. What is undefined is left out.
struct Gate {
  Tensor x;
  Tensor offsets{};
  Tensor rates{};
  double factor = 1;
  Tensor values{};
};
Tensor gate(const Backend& backend, const Gate& terms, at::ScalarType type);

// Which channels form pair i: (2i, 2i + 1), or (i, i + pairs).
enum class Pairing : uint8_t { kInterleaved, kHalves };

struct Angles {
  Tensor cosines;  // [tokens, pairs], float32, contiguous
  Tensor sines;
};

// x: [tokens, heads, width]. Turns the pairs that start at `first_channel`, and leaves the other channels as they are.
Tensor rope(const Backend& backend, const Tensor& x, const Angles& angles, int64_t first_channel, Pairing pairing);

}  // namespace gloam::ops
