// Products on tensor cores with stacks of weights, in which each group of rows meets a member of its own.
#pragma once

#include "ops/weight.h"

namespace gloam::ops {

// Members that are not stored in bfloat16 are rounded to it in slabs of at most this size. The results of several slabs
// must be copied together, so a large card does well to take all at once.
inline int64_t slab_bytes_on(int64_t card_bytes) { return card_bytes / 6; }

// As ops::stacked_linear. Results and gradients are rounded to bfloat16. Members without rows are never read.
Tensors stacked_linear_on_gpu(const Tensor& x, const std::vector<Weight>& stacks, const std::vector<int64_t>& counts,
                              int64_t slab_bytes, Result result = Result::kRead);

}  // namespace gloam::ops
