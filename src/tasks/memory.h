// Going by the memory at hand, before a model is loaded.
#pragma once

#include "plan/estimate.h"
#include "tasks/settings.h"

namespace gloam {

// Refuses a --batch-size that is out of all proportion to the data.
Workload workload_of(const Dataset& dataset, const OrderSettings& order);

// What the method makes of a step of so many examples, of these lengths. Every answer is taken to reach its limit.
Workload under_method(Workload examples, const JobSettings& settings, World& world);

// The layout that the ranks of `world` make.
Layout layout_of(const MeshSettings& mesh, const ExecutionSettings& execution, const World& world);

// Refuses a run that cannot fit, warns of one that may not, and returns its settings with --recompute auto and the size
// of a micro-batch resolved, alike on all ranks. That size decides a run's last bits, so it goes by the whole of a
// card, and not by what happens to be free. Recomputing gives the same bits.
ExecutionSettings fit_to_memory(const TrainSettings& settings, const LoadedModel& declared, const Dataset& dataset,
                                World& world);

// The same for a job that only runs forward.
ExecutionSettings fit_to_memory(const JobSettings& settings, const LoadedModel& declared, const Dataset& dataset,
                                World& world);

// For an engine whose batches are not known yet. It resolves only --offload auto, by what the weights and their
// optimizer need.
ExecutionSettings fit_weights(const EngineSettings& settings, const LoadedModel& declared, World& world);

// For one batch of an engine that has been loaded. It is given the settings as `fit_weights` left them.
ExecutionSettings fit_to_batch(const EngineSettings& settings, const LoadedModel& loaded, const Batch& batch,
                               bool trains, World& world);

// Whether this rank alone can take a sample of so many tokens without recomputation.
bool has_room_for_activations(const EngineSettings& settings, const LoadedModel& declared, int64_t tokens);

}  // namespace gloam
