// ops/indexer_loss.h as a few matmuls on tensor cores, and one kernel between them, for each block of queries.
#pragma once

#include "ops/indexer_loss.h"

namespace gloam::ops {

// Queries whose loss is computed together.
struct LossBlock {
  Run run;
  bool gathers;  // each query's selected keys, instead of scoring all that the block sees
};

// Whether a kernel takes these sizes, and has proved itself.
bool has_indexer_loss_kernel(const Student& student, const Teacher& teacher);

// Returns the gradients of the student's queries, weights and keys, and then the loss. A selection leaves out nothing
// that it has slots for, as an indexer's does.
Tensors indexer_loss_on_gpu(const Student& student, const Teacher& teacher, const Tensor& selection,
                            const std::vector<LossBlock>& blocks);

}  // namespace gloam::ops
