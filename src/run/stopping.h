// When a run saves by the clock, and when it stops before its end. A signal or a clock on any one rank decides for all.
#pragma once

#include "base/clock.h"
#include "parallel/world.h"
#include "run/settings.h"

namespace gloam {

class Stopping {
 public:
  struct Verdict {
    std::optional<std::string> reason_to_stop;  // such as "on SIGTERM"
    bool time_to_save;
  };

  // The time counts from here.
  explicit Stopping(const LongRunSettings& long_run)
      : time_limit_(long_run.time_limit), save_interval_(long_run.save_interval) {}

  // Before the first step. Until then there is nothing to save, and a signal ends the process as usual.
  void begin();

  // After each step, on every rank.
  Verdict agree(const World& world);

  void record_save(double seconds);

 private:
  std::optional<double> time_limit_;
  double save_interval_;
  Stopwatch since_start_;
  Stopwatch since_step_;
  Stopwatch since_save_;
  double longest_step_ = 0;  // with any evaluation and save
  double longest_save_ = 0;
};

}  // namespace gloam
