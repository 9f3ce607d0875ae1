// After a run, its recipe stands for its result: `eval`, `generate` and `export` then mean the tuned model.
#pragma once

#include "cli/options.h"

namespace gloam::cli {

// Puts the final/ of the recipe's run in place of its --model or --adapter, and its first held-out set in place of its
// --dataset, unless flags name those. Says which model and data that leaves.
Options with_result_of_recipe(Options options);

}  // namespace gloam::cli
