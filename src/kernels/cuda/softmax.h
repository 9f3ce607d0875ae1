// The running softmax of a thread's two rows of scores, which come some keys at a time.
#pragma once

#include "kernels/cuda/tiles.h"

namespace gloam::kernels::cuda {

// The peaks are of unscaled scores, and the totals of the thread's own columns.
struct Softmax {
  float peaks[2] = {-kInfinity, -kInfinity};
  float totals[2] = {0, 0};

  // Turns the scores of one row into weights, and returns the factor by which earlier weights shrink.
  template <int kKeys>
  GLOAM_DEVICE float advance(Sums<kKeys>& scores, int half, float exponent_scale) {
    float peak = peaks[half];
    GLOAM_UNROLL
    for (int group = 0; group < kKeys / 8; ++group) {
      peak = fmaxf(peak, fmaxf(scores.values[group][2 * half], scores.values[group][2 * half + 1]));
    }
    peak = max_over_lanes<4>(peak);
    const float decay = power_of_two((peaks[half] - peak) * exponent_scale);
    const float offset = -peak * exponent_scale;
    peaks[half] = peak;
    totals[half] *= decay;
    GLOAM_UNROLL
    for (int index = 0; index < kKeys / 8; ++index) {
      float (&group)[4] = scores.values[index];
      group[2 * half] = power_of_two(group[2 * half] * exponent_scale + offset);
      group[2 * half + 1] = power_of_two(group[2 * half + 1] * exponent_scale + offset);
      totals[half] += group[2 * half] + group[2 * half + 1];
    }
    return decay;
  }

  // Returns the inverse of a row's total. The log of its denominator and its largest logit go to `statistics`, unless
  // that is null.
  GLOAM_DEVICE float finish(int half, float scale, float* statistics) const {
    const float total = sum_over_lanes<4>(totals[half]);
    if (statistics != nullptr && first_column() == 0) {
      const float peak = peaks[half] * scale;
      store(statistics, Vector<float, 2>{{total == 0 ? 0 : peak + logf(total), peak}});
    }
    return total == 0 ? 0 : 1 / total;
  }
};

// Takes each score out of the softmax for which hides(half, column) holds.
template <int kKeys, typename Hides>
GLOAM_DEVICE void hide_scores(Sums<kKeys>& scores, const Hides& hides) {
  GLOAM_UNROLL
  for (int index = 0; index < kKeys / 2; ++index) {
    if (hides(index / 2 % 2, index / 4 * 8 + index % 2 + first_column())) {
      scores.values[index / 4][index % 4] = -kInfinity;
    }
  }
}

// Applies the factors of `Softmax::advance` to what the earlier weights have added up.
template <int kColumns>
GLOAM_DEVICE void shrink(Sums<kColumns>& sums, float upper, float lower) {
  if (ballot(upper != 1 || lower != 1) == 0) return;  // as in most rounds, once the peaks are found
  GLOAM_UNROLL
  for (int index = 0; index < kColumns / 2; ++index) sums.values[index / 4][index % 4] *= index % 4 < 2 ? upper : lower;
}

}  // namespace gloam::kernels::cuda
