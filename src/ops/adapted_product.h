// Products with adapted weights, in both directions, and the weights' gradients. Every use of a weight is built on
// this one class, which is why none can leave an adapter out.
//
// A weight maps its inner side to its outer side. A projection goes outward, and its backward pass inward. Absorbing
// MLA's keys into a query goes inward, and its backward pass outward. The weights' gradients are the same either way.
#pragma once

#include "ops/multiply.h"
#include "ops/weight.h"
#include "parallel/differentiable.h"

namespace gloam::ops {

enum class Direction : uint8_t { kOutward, kInward };

constexpr Direction reverse(Direction direction) {
  return direction == Direction::kOutward ? Direction::kInward : Direction::kOutward;
}

// Some rows of one weight, acting on some tokens of one head. No two pieces share a row of a weight.
struct Piece {
  size_t weight;
  Range weight_rows;
  Range tokens;
  int64_t head;
};

// Activations on one side of the weights.
struct Side {
  Tensor full;  // [tokens, heads, width]
  Tensor thin;  // [tokens, heads, rank], float32: `full` through the nearer factor, scaled. Undefined without adapters.
};

class AdaptedProduct {
 public:
  AdaptedProduct(std::vector<Weight> weights, std::vector<Piece> pieces);

  // W, A and B of each weight in turn. `Wanted` and lists of gradients below are in this order.
  Tensors parameters() const;

  // Activations, made ready to go in `direction`.
  Side enter(const Tensor& full, Direction direction) const;

  // The activations on the other side. Base and adapter are summed in float32, and rounded to `type` once.
  Tensor cross(const Side& from, Direction direction, at::ScalarType type) const;

  // One side holds activations and the other their results' gradients. Undefined gradients are created if wanted.
  void add_gradients(const Side& inner, const Side& outer, const Wanted& wanted, Tensors& gradients) const;

 private:
  std::vector<Weight> weights_;
  std::vector<Piece> pieces_;
  int64_t rank_ = 0;  // the largest
};

}  // namespace gloam::ops
