#include "optim/schedule.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace gloam {

double RateSchedule::at(int64_t step, int64_t steps) const {
  const auto done = static_cast<double>(step - 1);
  const auto total = static_cast<double>(steps);
  const double warmup = warmup_steps > 0 ? static_cast<double>(warmup_steps) : std::ceil(warmup_ratio * total);
  if (done < warmup) return peak * done / warmup;

  const double start =
      decay == Decay::kWarmupStableDecay ? std::max(warmup, total - std::ceil(decay_ratio * total)) : warmup;
  if (decay == Decay::kConstant || done <= start) return peak;
  const double progress = (done - start) / (total - start);
  const double left = decay == Decay::kCosine ? (1 + std::cos(std::numbers::pi * progress)) / 2 : 1 - progress;
  return floor + (peak - floor) * left;
}

}  // namespace gloam
