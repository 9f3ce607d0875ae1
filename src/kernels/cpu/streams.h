// Mixing the residual streams of hyper-connections, in one pass over them.
#pragma once

#include <span>

#include "kernels/matrix.h"

namespace gloam::kernels {

// Tensors of [tokens, rows, width]. A token's rows are those of each in turn.
using Stacked = std::span<const Heads>;

// out[t] = weights[t] times the rows of token t. weights: [tokens, out's rows, rows], float32 and contiguous.
void mix_streams(Stacked in, const float* weights, const Heads& out);

// The gradients of the weights, and of the last tensor of `in`.
void mix_streams_backward(Stacked in, const float* weights, const Heads& out_gradient, const Heads& last_gradient,
                          float* weight_gradients);

}  // namespace gloam::kernels
