// The training loop.
#pragma once

#include "run/settings.h"
#include "tasks/settings.h"

namespace gloam {

struct TrainResult {
  fs::path folder;                  // final/, or the checkpoint of a run that stopped
  int64_t steps;                    // those taken so far
  std::optional<double> last_loss;  // nothing, if the run had finished before
  bool finished;
};

// On rank 0, it sees each step's line of metrics.jsonl.
using StepListener = std::function<void(const Json& metrics)>;

TrainResult train(const TrainSettings& settings, const OutputSettings& output, const LongRunSettings& long_run,
                  World& world, const StepListener& on_step);

}  // namespace gloam
