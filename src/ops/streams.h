#pragma once

#include <memory>

#include "ops/backend.h"
#include "tensor/tensor.h"

namespace gloam::ops {

// The streams that enter a hyper-connection, which uses them several times. On a CPU, `mean_square` and `mix` only
// note their terms of the streams' gradient, and one pass over memory sums them all.
class Streams {
 public:
  // streams: [tokens, n, width]
  Streams(const Backend& backend, const Tensor& streams);

  // [tokens, n * width]
  Tensor flat() const { return flat_; }

  // Of each token's streams together: [tokens], float32.
  Tensor mean_square() const;

  // Each token's streams, followed by its row of `extra` if that is defined, mixed by the token's own matrix.
  // extra: [tokens, width]. weights: [tokens, m, n or n + 1], float32. Returns [tokens, m, width].
  Tensor mix(const Tensor& extra, const Tensor& weights) const;

 private:
  struct GradientTerms;

  Backend backend_;
  Tensor streams_;
  Tensor flat_;
  std::shared_ptr<GradientTerms> terms_;  // null where no CPU kernel runs
};

// Brings positive matrices close to doubly stochastic: each iteration but the first scales the rows to sum to 1, and
// each then the columns. matrices: [streams, streams, tokens], float32, so that these many small sums are vectorised.
Tensor sinkhorn(const Backend& backend, const Tensor& matrices, int64_t iterations, double epsilon);

}  // namespace gloam::ops
