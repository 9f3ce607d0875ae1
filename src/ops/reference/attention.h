// The attention operations in plain ATen. They save only their inputs, and autograd differentiates them one block of
// queries at a time, so they share no derivative with the kernels.
#pragma once

#include "ops/attention.h"

namespace gloam::ops {

Tensor flash_attention_reference(const Tensor& queries, const Tensor& keys, const Tensor& values,
                                 const Visibility& visibility, double scale, const Tensor& peaks);

Tensor sparse_attention_reference(const Tensor& queries, const Tensor& rope_queries, const Tensor& keys,
                                  const Visibility& visibility, double scale, const Tensor& peaks);

// [block, block.reach()], boolean: the keys that each query of the block attends to.
Tensor attended_keys(const Run& block, const Tensor& selection, at::Device device);

}  // namespace gloam::ops
