// Mixing the residual streams of hyper-connections, in one pass over them.
#pragma once

#include "kernels/matrix.h"

namespace gloam::kernels {

// A token's rows are its streams, followed by its rows of `extra`, which may have none.
struct Streams {
  Heads streams;  // [tokens, streams, width]
  Heads extra;    // [tokens, 0 or 1, width]

  int64_t rows() const { return streams.heads + extra.heads; }
};

// out[t] = weights[t] times the rows of token t. weights: [tokens, out's streams, rows], float32 and contiguous.
void mix_streams(const Streams& in, const float* weights, const Heads& out);

void mix_streams_backward(const Streams& in, const float* weights, const Heads& out_gradient,
                          const Streams& in_gradient, float* weight_gradients);

}  // namespace gloam::kernels
