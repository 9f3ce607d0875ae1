// --profile: records some steps with torch's profiler, which also sees a GPU's kernels. Each rank writes a Chrome
// trace, and rank 0 prints its time by scope.
#pragma once

#include <optional>

#include "base/files.h"
#include "base/range.h"

namespace gloam {

struct ProfileSettings {
  Range steps;                   // counted from 1; empty for no profile
  std::optional<int64_t> every;  // the steps after which the window comes again
};

class Profiler {
 public:
  Profiler(ProfileSettings settings, fs::path folder, int64_t rank, bool on_gpu)
      : settings_(settings), folder_(std::move(folder)), rank_(rank), on_gpu_(on_gpu) {}
  Profiler(const Profiler&) = delete;
  Profiler& operator=(const Profiler&) = delete;
  ~Profiler();

  // Around every step.
  void before(int64_t step);
  void after(int64_t step, bool last_of_run);

 private:
  // The step's place in its window, which may be outside it.
  int64_t phase(int64_t step) const;

  ProfileSettings settings_;
  fs::path folder_;
  int64_t rank_;
  bool on_gpu_;
  std::optional<int64_t> recording_since_;
};

}  // namespace gloam
