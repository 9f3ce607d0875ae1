// Going by the memory at hand, before a model is loaded.
#pragma once

#include "train/loaded_model.h"

namespace gloam {

// Warns if the run cannot fit, and returns its settings with --recompute auto resolved, alike on all ranks. Recomputing
// gives the same bits, so this never changes a result.
ExecutionSettings fit_to_memory(const TrainSettings& settings, const LoadedModel& declared, const Dataset& dataset,
                                World& world);

// Whether this rank alone can take a sample of so many tokens without recomputation.
bool has_room_for_activations(const TrainSettings& settings, const LoadedModel& declared, ExecutionSettings execution,
                              int64_t tokens);

}  // namespace gloam
