// The settings of the sections "Long runs" and "Data" that only some commands need.
#pragma once

#include "cli/settings.h"
#include "run/settings.h"

namespace gloam::cli {

LongRunSettings long_run_settings(const Options& options, const TrainSettings& settings, const OutputSettings& output);

// Those of --eval-dataset.
std::vector<NamedSource> eval_sets(const Options& options);

// For the worker: see python/gloam_worker/options.py.
Json text_options(const Options& options);

}  // namespace gloam::cli
