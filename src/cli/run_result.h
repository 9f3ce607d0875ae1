// After a run, its recipe stands for its result: every command that uses a model then means the tuned model.
#pragma once

#include "cli/options.h"
#include "parallel/world.h"

namespace gloam::cli {

// Puts the final/ of the recipe's run in place of its --model or --adapter, and its first held-out set in place of its
// --dataset, unless flags name those. Says which model and data that leaves. With no model, it takes the adapter's
// base.
Options with_result_of_recipe(Options options, World& world);

// The same, without what the recipe says of its own batches, and of ranks and a GPU that this run does not have.
Options for_answering(Options options, World& world);

}  // namespace gloam::cli
