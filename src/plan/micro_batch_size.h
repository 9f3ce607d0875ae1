// How many tokens go through the model at once.
#pragma once

#include "plan/estimate.h"

namespace gloam {

// The size in the settings, which on a GPU has been settled by its memory: see tasks/memory.h. A CPU's default is about
// the fewest tokens that keep the matmuls at their rate, since more would only take memory.
int64_t micro_batch_tokens(const ExecutionSettings& settings, const Model& model, int64_t context_ranks);

// The same where the model is now.
int64_t micro_batch_tokens(const ExecutionSettings& settings, const Model& model);

// The size decides the order of sums, so a run records it, with the layout that it was chosen for.
Json record_of_micro_batch_size(const Layout& layout, const Model& model);

// Takes the recorded size, unless the layout has its own. Another layout has other bits anyway, and other needs.
void keep_recorded_micro_batch_size(Layout& layout, const Json& record);

}  // namespace gloam
