// Progress through a known number of units: a bar on a terminal, and plain lines elsewhere.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "base/clock.h"

namespace gloam {

class Progress {
 public:
  // `done` units were finished before, and do not count toward the rate.
  Progress(std::string unit, int64_t total, int64_t done = 0, std::string measure = "loss");

  // Records that `done` units are finished, the newest of which held `tokens` tokens. A narrow terminal does
  // without the last of the `details`.
  void update(int64_t done, int64_t tokens, double measure, std::vector<std::string> details = {});

 private:
  std::string unit_;
  std::string measure_;
  int64_t total_;
  int64_t done_at_start_;
  int64_t tokens_ = 0;
  Stopwatch clock_;
  double shown_at_;
};

}  // namespace gloam
