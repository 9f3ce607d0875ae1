// Matmuls with adapted weights, in both directions, and the weights' gradients, on the CPU and for the references.
// Every use of a weight is built on this class or on its counterparts in ops/gpu, which is why none can leave an
// adapter out.
#pragma once

#include "ops/matmul.h"
#include "ops/weight.h"
#include "parallel/differentiable.h"

namespace gloam::ops {

// Some rows of one weight, acting on some tokens of one head. No two pieces share a row of a weight.
struct Piece {
  size_t weight;
  Range weight_rows;
  Range tokens;
  int64_t head;
};

// Activations on one side of the weights. If all pieces have head 0, they may lack that dimension.
struct Side {
  Tensor full;      // [tokens, heads, width]
  Tensor low_rank;  // [tokens, heads, rank], float32: `full` through the nearer factor, scaled, if there is one
};

class LoraMatmul {
 public:
  LoraMatmul(const Backend& backend, std::vector<Weight> weights, std::vector<Piece> pieces);

  Tensors parameters() const { return tensors_of(weights_); }

  // Adds the low-rank part to activations that are to go in `direction`.
  Side with_low_rank(const Tensor& full, Direction direction) const;

  // The activations on the other side. Base and adapter are summed in float32, with `sum` if that is
  // defined, and then rounded to `type`.
  Tensor project(const Side& from, Direction direction, at::ScalarType type, const Tensor& sum = {}) const;

  // One side holds activations and the other their results' gradients. Undefined gradients are created if wanted.
  void add_gradients(const Side& inner, const Side& outer, const Wanted& wanted, Tensors& gradients) const;

 private:
  Backend backend_;
  std::vector<Weight> weights_;
  std::vector<Piece> pieces_;
  int64_t rank_ = 0;  // the largest
};

}  // namespace gloam::ops
