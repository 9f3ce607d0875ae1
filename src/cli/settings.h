// From options to the engine's settings. Options that contradict each other are refused here, before any work.
#pragma once

#include "cli/options.h"
#include "tasks/export.h"
#include "tasks/settings.h"

namespace gloam::cli {

Sources sources(const Options& options);
ModelSettings model_settings(const Options& options);
DataUse data_use(const Options& options);
DataSettings data_settings(const Options& options);
MeshSettings mesh_settings(const Options& options);
Offload offload_settings(const Options& options);
// Whether the command computes on a GPU, or plans for them.
bool is_for_gpu(const Options& options);
ExecutionSettings execution_settings(const Options& options);
JobSettings job_settings(const Options& options);
void read_recipe_settings(const Options& options, TuningSettings& tuning);
void keep_from_resumed_run(const Options& options, World& world, TrainSettings& settings);
TrainSettings train_settings(const Options& options, World& world);
OutputSettings output_settings(const Options& options, const TrainSettings& settings);
std::optional<NewIndexers> new_indexers(const Options& options);
ExportSettings export_settings(const Options& options);

}  // namespace gloam::cli
