// Differentiable matmuls with adapted weights.
#pragma once

#include <optional>

#include "ops/weight.h"

namespace gloam::ops {

// [tokens, inner] to [tokens, outer], in the type of `x` unless another is given. With `rows`, only those outputs.
Tensor linear(const Backend& backend, const Tensor& x, const Weight& weight,
              std::optional<at::ScalarType> type = std::nullopt, std::optional<Range> rows = std::nullopt);

// The same for several weights of one input.
Tensors linear_together(const Backend& backend, const Tensor& x, const std::vector<Weight>& weights,
                        std::optional<Range> rows = std::nullopt);

// The first counts[0] rows of `x` go through weights[0], the next counts[1] through weights[1], and so on.
Tensor grouped_linear(const Backend& backend, const Tensor& x, std::vector<Weight> weights,
                      const std::vector<int64_t>& counts);

// The same for several stacks of one input. W, A and B of a stack each hold those of all its members, by rows.
Tensors stacked_linear(const Backend& backend, const Tensor& x, const std::vector<Weight>& stacks,
                       const std::vector<int64_t>& counts, Result result = Result::kRead);

// For a weight whose rows are equal blocks, one for each head, and of which each head uses `rows` of its block:
// [tokens, heads, rows] to [tokens, heads, inner], through the transpose,
Tensor absorb(const Backend& backend, const Tensor& x, const Weight& weight, Range rows);
// and [tokens, heads, inner] to [tokens, heads, rows].
Tensor expand(const Backend& backend, const Tensor& x, const Weight& weight, Range rows);

}  // namespace gloam::ops
