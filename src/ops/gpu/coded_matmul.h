// Grouped matmuls that decode quantised stacks as they go, so that the stacks are never written out in bfloat16.
#pragma once

#include "ops/gpu/groups.h"

namespace gloam::ops {

// An adapter's share of a matmul, in bfloat16.
struct LowRankTerm {
  Tensor rows;     // [rows, rank]
  Tensor factors;  // outward B: [members, all outer, rank]. Inward A: [members, rank, inner].
};

// Outward, from [rows, inner] to the outputs of all stacks side by side, and inward back. Returns an undefined tensor
// if this card has no kernel for the stacks' encoding and sizes, or if there are rows enough to repay widening them.
Tensor coded_matmul(const std::vector<Stored>& stacks, Direction direction, const Tensor& x, const LowRankTerm& term,
                    const Groups& groups);

}  // namespace gloam::ops
