// From options to the engine's settings. Options that contradict each other are refused here, before any work.
#pragma once

#include "cli/options.h"
#include "tasks/export.h"
#include "tasks/prompter.h"
#include "tasks/server_check.h"
#include "tasks/settings.h"

namespace gloam::cli {

// Without --model, it is the one that the adapter names as its base.
Options with_adapters_base(Options options, World& world);
Sources sources(const Options& options);
ModelSettings model_settings(const Options& options);
DataUse data_use(const Options& options);
DataSettings data_settings(const Options& options);
MeshSettings mesh_settings(const Options& options);
bool offloads_as_needed(const Options& options);
Offload offload_settings(const Options& options);
// Whether the command computes on a GPU, or plans for them.
bool is_for_gpu(const Options& options);
ExecutionSettings execution_settings(const Options& options);
Example example_of(const Options& options);
// By name, those that depend on the objective.
Json objective_defaults(const Options& options);
MethodSettings method_settings(const Options& options);
JobSettings job_settings(const Options& options);
OrderSettings order_settings(const Options& options, const JobSettings& job);
void read_recipe_settings(const Options& options, TuningSettings& tuning);
void keep_from_resumed_run(const Options& options, World& world, TrainSettings& settings);
double learning_rate(const Options& options, Tuner tuner);
// For a command that has no dataset to train on.
EngineSettings engine_settings(const Options& options);
TrainSettings train_settings(const Options& options, World& world);
std::optional<at::ScalarType> saved_type(const Options& options);
OutputSettings output_settings(const Options& options, const TrainSettings& settings);
std::optional<NewIndexers> new_indexers(const Options& options);
ExportSettings export_settings(const Options& options);
Sampling sampling_settings(const Options& options);
PromptSettings prompt_settings(const Options& options);
ServerSettings server_settings(const Options& options);

}  // namespace gloam::cli
