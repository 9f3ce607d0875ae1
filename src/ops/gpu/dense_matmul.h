// ops/lora_matmul.h on tensor cores, for weights that all tokens go through. Operands are rounded to bfloat16, and
// summed in float32.
#pragma once

#include "ops/weight.h"
#include "parallel/differentiable.h"

namespace gloam::ops {

// Several weights may share their inner side. Activations are [tokens, width], or [tokens, heads, width] for a weight
// whose rows are a block for each head.
class DenseMatmul {
 public:
  struct Side {
    Tensors full;     // one on the inner side, and one for each weight on the outer
    Tensor low_rank;  // `full` through the nearer factors, side by side. Undefined without adapters.
  };

  // Each weight uses its `rows`, which with heads count within a head's block.
  DenseMatmul(const Backend& backend, std::vector<Weight> weights, std::vector<Range> rows, int64_t heads = 1);

  Side with_low_rank(Tensors full, Direction direction) const;
  Tensors project(const Side& from, Direction direction, at::ScalarType type) const;
  void add_gradients(const Side& inner, const Side& outer, const Wanted& wanted, Tensors& gradients) const;

  // All three, for autograd.
  Tensors apply(const Tensor& x, Direction direction, at::ScalarType type) const;

 private:
  // The B of each weight, and then all A as one matrix.
  Tensors rounded_factors() const;

  // The rows in use, of a matrix that has a row for each of the weight's.
  Tensor used_rows(const Tensor& matrix, size_t weight) const;
  Tensor rounded_base(size_t weight) const;

  FactorCache* factors_;
  std::vector<Weight> weights_;
  std::vector<Range> rows_;
  std::vector<Range> ranks_;  // each weight's columns of `low_rank`
  int64_t heads_;
};

}  // namespace gloam::ops
