// Where a run writes, where it comes from, and how it looks after itself.
#pragma once

#include "base/json.h"
#include "run/profiler.h"
#include "tensor/tensor.h"

namespace gloam {

enum class Existing : uint8_t { kRefuse, kResume, kOverwrite };

struct OutputSettings {
  fs::path folder;
  Existing existing;
  int64_t save_steps;
  std::optional<at::ScalarType> type;
  Json defining_options;  // those that a resumed run must repeat
  Json lasting_options;   // those that it keeps unless its command changes them
  ProfileSettings profile{};
};

// The checkpoint of another run, from which this one takes its first step.
struct Continuation {
  fs::path checkpoint;
  Json changes;      // for each option that differs, by name: its value then and now
  bool trains_less;  // some tensor may have trained then, and not now
};

struct LongRunSettings {
  int64_t eval_steps = 0;        // 0: only after the last step
  int64_t keep_checkpoints = 0;  // 0: all
  bool keep_best = false;
  double save_interval = 0;          // in seconds, between checkpoints by the clock; 0: none
  std::optional<double> time_limit;  // in seconds
  bool tensorboard = false;
  std::vector<std::string> trackers{};
  bool save_rollouts = false;
  bool save_last = false;
  std::optional<std::string> on_checkpoint{};  // a shell command
  std::optional<Continuation> continuation{};  // unless the run has a checkpoint of its own
  std::string recipe;                          // every option of the run, to be saved with it
};

}  // namespace gloam
