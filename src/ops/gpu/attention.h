// The two forms of attention on a GPU, in bfloat16. Each returns an undefined tensor, after a warning, for sizes that
// it has no kernel for.
#pragma once

#include "ops/attention.h"

namespace gloam::ops {

Tensor flash_attention_on_gpu(const Tensor& queries, const Tensor& keys, const Tensor& values,
                              const Visibility& visibility, double scale, const Tensor& peaks, Memo* memo);

// What that takes where no kernel of ours fits.
Tensor library_attention_on_gpu(const Tensor& queries, const Tensor& keys, const Tensor& values,
                                const Visibility& visibility, double scale, const Tensor& peaks);

Tensor sparse_attention_on_gpu(const Tensor& queries, const Tensor& rope_queries, const Tensor& keys,
                               const Visibility& visibility, double scale, const Tensor& peaks, const Savings& savings);

// For estimates, which know no card.
inline constexpr int64_t kTypicalMultiprocessors = 132;

// Whether Hopper has kernels for flash attention with heads of these widths.
bool has_flash_kernels(int64_t key_width, int64_t value_width);

// About the most that the backward pass of sparse attention holds for itself, in a sample of `length` tokens with keys
// of this width. With no slots, a query attends to all that it sees.
double sparse_backward_bytes(int64_t length, int64_t slots, int64_t width);

// The same for LibTorch's flash attention, beyond one float32 gradient of the queries. To sum in a fixed order, it has
// one such gradient for every few multiprocessors.
double flash_backward_bytes(int64_t length, int64_t width);

}  // namespace gloam::ops
