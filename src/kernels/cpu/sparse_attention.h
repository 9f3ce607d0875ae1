// MLA in its absorbed form: every head of a query attends to the same selected latents.
#pragma once

#include "kernels/matrix.h"
#include "kernels/visibility.h"

namespace gloam::kernels {

// A key is a latent followed by its RoPE part, which may be empty. Its value is the latent alone.
struct SparseAttention {
  Heads queries;       // [queries, heads, latent]
  Heads rope_queries;  // [queries, heads, rope]
  Matrix keys;         // [keys, sparse_key_stride], float32, with zeros after the RoPE part
  Visibility visibility;
  float scale = 1;
  Heads out;         // [queries, heads, latent]
  Heads statistics;  // [queries, heads, 2], float32: the log of each softmax's denominator, and its largest logit
};

struct SparseGradients {
  Heads out;
  Heads queries;  // may lie over the queries themselves
  Heads rope_queries;
  Matrix keys;  // laid out like the keys, and added to
};

// The width that rows of keys are padded to.
int64_t sparse_key_stride(int64_t key_width);

void sparse_attention(const SparseAttention& problem);

// Each key's gradient is summed in the order of the queries, whatever the number of threads.
void sparse_attention_backward(const SparseAttention& problem, const SparseGradients& gradients);

}  // namespace gloam::kernels
