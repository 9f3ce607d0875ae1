#pragma once

#include "ops/backend.h"
#include "tensor/stored.h"

namespace gloam::ops {

// The matrix W + scale * B A, which is never formed. The tensors are handles: an operation keeps them and no copy, and
// reads them again in its backward pass.
struct Weight {
  Stored base;  // W: [outer, inner]
  Tensor a{};   // [rank, inner], float32; undefined without an adapter
  Tensor b{};   // [outer, rank], float32
  double scale = 1;

  bool adapted() const { return a.defined(); }
  int64_t outer() const { return base.shape()[0]; }
  int64_t inner() const { return base.shape()[1]; }
};

// W, A and B of each weight in turn. Lists of gradients, and of those that are wanted, are in this order.
enum Factor : uint8_t { kBase, kA, kB, kFactors };

inline Tensors tensors_of(const std::vector<Weight>& weights) {
  Tensors tensors;
  for (const Weight& weight : weights) tensors.insert(tensors.end(), {weight.base.values, weight.a, weight.b});
  return tensors;
}

// A matmul that is wanted only for its backward pass may leave its result unwritten.
enum class Result : uint8_t { kRead, kUnread };

// A weight maps its inner side to its outer side. A projection goes outward, and its backward pass inward. Absorbing
// MLA's keys into a query goes inward, and its backward pass outward. The weights' gradients are the same either way.
enum class Direction : uint8_t { kOutward, kInward };

constexpr Direction reverse(Direction direction) {
  return direction == Direction::kOutward ? Direction::kInward : Direction::kOutward;
}

}  // namespace gloam::ops
