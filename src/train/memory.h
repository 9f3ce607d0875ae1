// Deciding from the memory at hand whether to keep activations.
#pragma once

#include "train/settings.h"

namespace gloam {

// The settings with kAuto resolved, alike on all ranks. Recomputing gives the same bits, so this never changes a
// result.
ExecutionSettings settle_recompute(const TrainSettings& settings, Model& model, int64_t longest_sample,
                                   const World& world);

}  // namespace gloam
