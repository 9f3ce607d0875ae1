// The training loop.
#pragma once

#include "train/settings.h"

namespace gloam {

struct TrainResult {
  fs::path folder;
  int64_t steps;
  std::optional<double> last_loss;  // nothing, if the run had finished before
};

TrainResult train(const TrainSettings& settings, const OutputSettings& output, World& world);

}  // namespace gloam
