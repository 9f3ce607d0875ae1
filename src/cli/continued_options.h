// A run under --continue-from has the options of the checkpoint's run, but for those that its command gives.
#pragma once

#include "cli/options.h"
#include "parallel/world.h"
#include "run/settings.h"

namespace gloam::cli {

// By name. If what trains has changed, the checkpoint is the model or the adapter, so that no tensor loses what it has
// learned.
Json inherited_options(const Options& options);

// Nothing without --continue-from, or once the run has a checkpoint of its own to resume from.
std::optional<Continuation> continuation(const Options& options, const OutputSettings& output, World& world);

// For a command that does not train, the recipe of a phase also has what that phase inherits.
Options with_rest_of_phase(Options options);

// The record of the checkpoint, if the memory that its micro-batches needed is what this run's will. Otherwise null.
Json record_of_like_phase(const Options& options);

}  // namespace gloam::cli
