#pragma once

#include "formats/stored.h"

namespace gloam::ops {

// The matrix W + scale * B A, which is never formed. The tensors are handles: an operation keeps them and no copy, and
// reads them again in its backward pass.
struct Weight {
  Stored base;  // W: [outer, inner]
  Tensor a{};   // [rank, inner], float32; undefined without an adapter
  Tensor b{};   // [outer, rank], float32
  double scale = 1;

  bool adapted() const { return a.defined(); }
  int64_t outer() const { return base.values.size(0); }
  int64_t inner() const { return base.values.size(1); }
};

}  // namespace gloam::ops
