// Proves a training set-up. The first step runs as asked, and then plainly: on one rank, in float32, a sample in each
// micro-batch, with the reference kernels, expanded attention and, if memory allows, no recomputation. A third run,
// plain but for the asked precision and a nudge to the weights, measures how much rounding alone can do.
#pragma once

#include "tasks/comparison.h"
#include "tasks/settings.h"

namespace gloam {

struct Verification {
  std::string set_up;
  double loss = 0;
  double plain_loss = 0;
  std::vector<Finding> totals;   // the loss and the gradient's norm
  std::vector<Finding> choices;  // of each layer that makes any
  std::vector<Finding> gradients;
  std::vector<Finding> updates;
  std::vector<std::string> not_exercised;
};

// The step as asked. bfloat16's noise hides all but gross faults, so after a step in that comes the same in float32.
// Only rank 0 gets any.
std::vector<Verification> verify(const TrainSettings& settings, World& world);

}  // namespace gloam
