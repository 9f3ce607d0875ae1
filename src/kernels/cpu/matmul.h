// Matmuls: dense, grouped by expert or batched over heads, in any mix of element types.
#pragma once

#include <span>
#include <vector>

#include "kernels/matrix.h"

namespace gloam::kernels {

struct Term {
  Matrix left;             // [rows, depth]
  Matrix right;            // [depth, columns]
  bool may_round = false;  // both to bfloat16, on a processor that multiplies those faster
};

// out = scale * (the sum of the terms, and `out` if it accumulates), taken in float32 and rounded once. `out` has
// contiguous rows.
struct Matmul {
  Matrix out;
  std::vector<Term> terms;
  bool accumulate = false;
  float scale = 1;
};

// Computes all the matmuls side by side. The bits of a result do not depend on the number of threads.
void run_matmuls(std::span<const Matmul> matmuls);

}  // namespace gloam::kernels
