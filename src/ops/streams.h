#pragma once

#include "ops/backend.h"
#include "tensor/tensor.h"

namespace gloam::ops {

// Each token's streams, followed by its row of `extra` if that is defined, mixed by the token's own matrix.
// streams: [tokens, n, width]. extra: [tokens, width]. weights: [tokens, m, n or n + 1], float32. Returns [tokens, m,
// width].
Tensor mix_streams(const Backend& backend, const Tensor& streams, const Tensor& extra, const Tensor& weights);

// Brings positive matrices close to doubly stochastic: each iteration but the first scales the rows to sum to 1, and
// each then the columns. matrices: [streams, streams, tokens], float32, so that these many small sums are vectorised.
Tensor sinkhorn(const Backend& backend, const Tensor& matrices, int64_t iterations, double epsilon);

}  // namespace gloam::ops
