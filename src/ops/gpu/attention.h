// The two forms of attention on a GPU, in bfloat16. Each returns an undefined tensor, after a warning, for sizes that
// it has no kernel for.
#pragma once

#include "ops/attention.h"

namespace gloam::ops {

Tensor flash_attention_on_gpu(const Tensor& queries, const Tensor& keys, const Tensor& values,
                              const Visibility& visibility, double scale, const Tensor& peaks);

Tensor sparse_attention_on_gpu(const Tensor& queries, const Tensor& query_tails, const Tensor& keys,
                               const Visibility& visibility, double scale, const Tensor& peaks, const Savings& savings);

// About the most that the backward pass of sparse attention holds for itself, in a sample of `length` tokens with keys
// of this width. With no slots, a query attends to all that it sees.
double sparse_backward_bytes(int64_t length, int64_t slots, int64_t width);

}  // namespace gloam::ops
