// MLA in its absorbed form: every head of a query attends to the same selected latents.
#pragma once

#include "kernels/cpu/attention/attention_block.h"
#include "kernels/visibility.h"

namespace gloam::kernels {

// A key is a latent followed by its RoPE part, which may be empty. Its value is the latent alone.
struct SparseAttention {
  Heads queries;       // [queries, heads, latent]
  Heads rope_queries;  // [queries, heads, rope]
  Matrix keys;         // the table of `sparse_key_layout`, with zeros after the RoPE part
  Visibility visibility;
  float scale = 1;
  Heads out;         // [queries, heads, latent]
  Heads statistics;  // [queries, heads, 2], float32: the log of each softmax's denominator, and its largest logit
  // [queries, slots, heads padded], or null. The forward pass fills it, and the backward pass then saves a matmul.
  float* scores = nullptr;
};

struct SparseGradients {
  Heads out;
  Heads queries;  // may lie over the queries themselves
  Heads rope_queries;
  Matrix keys;  // float32, with the layout's gradient stride, and added to
};

inline KeyLayout sparse_key_layout(int64_t latent, int64_t rope, bool may_round) {
  return KeyLayout::of(latent + rope, 0, latent, may_round);
}

void sparse_attention(const SparseAttention& problem);

// Each key's gradient is summed in the order of the queries, whatever the number of threads.
void sparse_attention_backward(const SparseAttention& problem, const SparseGradients& gradients);

}  // namespace gloam::kernels
