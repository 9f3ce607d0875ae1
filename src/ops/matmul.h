// How matrices are multiplied on the CPU, and by the references. It is not differentiable: ops/linear.h is.
#pragma once

#include "ops/backend.h"
#include "tensor/stored.h"

namespace gloam::ops {

struct Term {
  Stored left;   // [rows, depth]
  Stored right;  // [depth, columns]
};

// out = scale * (the sum of the terms, and `out` if it accumulates), taken in float32 and rounded once. Operands may
// differ in type. In a bfloat16 run a CPU may round them to that first, where one of a term's two is bfloat16 already.
struct Matmul {
  Tensor out;  // float32 or bfloat16, with contiguous rows
  std::vector<Term> terms;
  bool accumulate = false;
  double scale = 1;
};

// The outputs must not overlap.
void run_matmuls(const Backend& backend, const std::vector<Matmul>& matmuls);

}  // namespace gloam::ops
