// How the ranks of one run find each other at a store.
#pragma once

#include <cmath>
#include <functional>
#include <string>
#include <torch/csrc/distributed/c10d/Store.hpp>
#include <vector>

#include "parallel/launch.h"

namespace gloam {

struct Meeting {
  std::string prefix;       // of the run's keys
  std::vector<int> absent;  // the ranks that did not come in time
};

// A launcher's store outlives a command: torchrun may restart it, or run a script with several. Each gets its own keys.
// The environment cannot tell them apart, since each of torchrun's agents counts only the restarts that it caused.
Meeting find_meeting(c10d::Store& store, const Launch& launch, double timeout_seconds);

// The ranks that have not set the key of `stem` and their number.
std::vector<int> ranks_without(c10d::Store& store, const std::string& stem, int size);

// Polls ever more slowly. Returns false if `seconds` pass first.
bool wait_until(const std::function<bool()>& done, double seconds = HUGE_VAL);

}  // namespace gloam
