// When a run saves and stops before its end. A signal or a clock on any one rank decides for all.
#pragma once

#include "base/clock.h"
#include "parallel/world.h"

namespace gloam {

class Stopping {
 public:
  // The time counts from here.
  explicit Stopping(std::optional<double> time_limit) : time_limit_(time_limit) {}

  // Before the first step. Until then there is nothing to save, and a signal ends the process as usual.
  void begin();

  // After each step, on every rank: the reason to stop, such as "on SIGTERM".
  std::optional<std::string> agree(const World& world);

  void record_save(double seconds) { longest_save_ = std::max(longest_save_, seconds); }

 private:
  std::optional<double> time_limit_;
  Stopwatch since_start_;
  Stopwatch since_step_;
  double longest_step_ = 0;  // with any evaluation and save
  double longest_save_ = 0;
};

}  // namespace gloam
