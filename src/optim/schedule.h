// Learning-rate schedules, step for step those of transformers.
#pragma once

#include <cstdint>

namespace gloam {

enum class Decay : uint8_t { kConstant, kLinear, kCosine, kWarmupStableDecay };

struct RateSchedule {
  Decay decay;
  double peak;
  double floor;
  int64_t warmup_steps;
  double warmup_ratio;  // used if there are no `warmup_steps`
  double decay_ratio;   // the last share of the run, over which kWarmupStableDecay falls linearly

  // For step 1 to `steps`. Warm-up starts from 0, and the decay would reach the floor one step after the last.
  double at(int64_t step, int64_t steps) const;
};

}  // namespace gloam
