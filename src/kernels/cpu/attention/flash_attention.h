// Causal attention over per-head keys and values, masked by a selection if there is one. A block of queries computes
// with every key that any of them selects.
#pragma once

#include "kernels/matrix.h"
#include "kernels/visibility.h"

namespace gloam::kernels {

struct FlashAttention {
  Heads queries;  // [queries, heads, key width]
  Heads keys;     // [keys, key heads, key width], each serving an equal group of neighbouring heads
  Heads values;   // [keys, key heads, value width]
  Visibility visibility;
  float scale = 1;
  Heads out;               // [queries, heads, value width]
  Heads statistics;        // [queries, heads, 2], float32: the log of each softmax's denominator, and its largest logit
  Matrix key_endings{};    // [keys, width], not in decoding: what all heads' keys end in, which `keys` then lacks
  bool may_round = false;  // the operands of its matmuls to bfloat16, on a processor that multiplies those faster
  // [heads, kept_flash_scores], or null. The forward pass fills it, and the backward pass then saves a matmul.
  float* scores = nullptr;
};

// The gradients of keys and values have a head for each query head, which the caller sums by group. Rows that no
// query sees are not written.
struct FlashGradients {
  Heads out;
  Heads queries;
  Heads keys;
  Heads values;
  Heads key_endings{};
};

void flash_attention(const FlashAttention& problem);
void flash_attention_backward(const FlashAttention& problem, const FlashGradients& gradients);

}  // namespace gloam::kernels
