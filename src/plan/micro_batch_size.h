// How many tokens go through the model at once.
#pragma once

#include "plan/estimate.h"

namespace gloam {

// The size in the settings, which on a GPU has been settled by its memory: see tasks/memory.h. On a CPU, more tokens
// than the default would take memory and gain little.
inline int64_t micro_batch_tokens(const ExecutionSettings& settings) {
  constexpr int64_t kOnCpu = 4096;
  return settings.micro_batch_tokens.value_or(kOnCpu);
}

// The size decides the order of sums, so a run records it, with the layout that it was chosen for.
Json record_of_micro_batch_size(const Layout& layout);

// Takes the recorded size, unless the layout has its own. Another layout has other bits anyway, and other needs.
void keep_recorded_micro_batch_size(Layout& layout, const Json& record);

}  // namespace gloam
