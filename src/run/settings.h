// How a long run looks after itself. None of this changes what it trains.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace gloam {

struct CareSettings {
  int64_t eval_steps = 0;        // 0: only after the last step
  int64_t keep_checkpoints = 0;  // 0: all
  bool keep_best = false;
  double save_interval = 0;          // in seconds, between checkpoints by the clock; 0: none
  std::optional<double> time_limit;  // in seconds
  bool tensorboard = false;
  std::string recipe;  // every option of the run, to be saved with it
};

}  // namespace gloam
