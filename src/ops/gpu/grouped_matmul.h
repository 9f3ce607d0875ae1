// Matmuls on tensor cores with stacks of weights, in which each group of rows meets a member of its own.
#pragma once

#include <optional>

#include "ops/weight.h"

namespace gloam::ops {

// Members that are not stored in bfloat16, and that no kernel decodes as it goes, are rounded to it a slab at a time.
// The results of several slabs must be copied together, so a slab grows beyond this size to half of the memory that is
// free. That changes no bit.
inline constexpr int64_t kLeastSlabBytes = int64_t{2} << 30U;

// As ops::stacked_linear. Results and gradients are rounded to bfloat16. Members without rows are never read.
Tensors stacked_linear_on_gpu(const Backend& backend, const Tensor& x, const std::vector<Weight>& stacks,
                              const std::vector<int64_t>& counts, Result result,
                              std::optional<int64_t> slab_bytes = std::nullopt);

}  // namespace gloam::ops
