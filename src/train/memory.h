// Going by the memory at hand, before a model is loaded.
#pragma once

#include "train/loaded_model.h"

namespace gloam {

// Warns if the run cannot fit, and returns its settings with --recompute auto resolved, alike on all ranks. Recomputing
// gives the same bits, so this never changes a result.
ExecutionSettings fit_to_memory(const TrainSettings& settings, const LoadedModel& declared, const Dataset& dataset,
                                World& world);

}  // namespace gloam
