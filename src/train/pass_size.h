// How many tokens go through the model at once.
#pragma once

#include "train/settings.h"

namespace gloam {

// --micro-batch-tokens, or else about the fewest that keep the products at their rate: more would only take memory.
int64_t pass_tokens(const ExecutionSettings& settings, const Model& model, int64_t context_ranks, bool on_gpu);

// The same where the model is now.
int64_t pass_tokens(const ExecutionSettings& settings, const Model& model);

}  // namespace gloam
