// Softmax in its several forms. Attention scores have a column for each softmax, so nothing is summed across lanes.
#pragma once

#include "kernels/cpu/simd.h"
#include "kernels/cpu/simd/vector.h"

namespace gloam::kernels {
namespace {

inline void mask_scores(Scores scores, const uint64_t* visible) {
  const Ints lane_bits = (Ints{} + 1) << lane_numbers();
  for (int64_t key = 0; key < scores.keys; ++key) {
    if (visible[key] == ~uint64_t{0}) continue;
    float* row = scores.data + key * scores.width;
    for (int64_t column = 0; column < scores.width; column += kLanes) {
      const Ints seen = lane_bits & static_cast<int32_t>(visible[key] >> column);
      store(seen != 0 ? load(row + column) : splat(-kInfinity), row + column);
    }
  }
}

inline void softmax_step(Scores scores, float* peaks, float* sums, float* decay) {
  for (int64_t column = 0; column < scores.width; column += kLanes) {
    float* first = scores.data + column;
    const Floats old_peak = load(peaks + column);
    Floats peak = old_peak;
    for (int64_t key = 0; key < scores.keys; ++key) peak = maximum(load(first + key * scores.width), peak);
    Floats sum{};
    for (int64_t key = 0; key < scores.keys; ++key) {
      const Floats weight = exponential(load(first + key * scores.width) - peak);
      store(weight, first + key * scores.width);
      sum += weight;
    }
    const Floats shrink = exponential(old_peak - peak);
    store(peak, peaks + column);
    store(load(sums + column) * shrink + sum, sums + column);
    store(shrink, decay + column);
  }
}

inline void softmax_gradient(Scores scores, float* gradients, const float* log_sums, const float* deltas) {
  for (int64_t key = 0; key < scores.keys; ++key) {
    for (int64_t column = 0; column < scores.width; column += kLanes) {
      const int64_t at = key * scores.width + column;
      const Floats probability = exponential(load(scores.data + at) - load(log_sums + column));
      store(probability, scores.data + at);
      store(probability * (load(gradients + at) - load(deltas + column)), gradients + at);
    }
  }
}

inline float log_sum_exp(const float* values, int64_t count) {
  const auto padded = [&](int64_t at, int64_t lanes) {
    return lane_numbers() < static_cast<int32_t>(lanes) ? load(values + at, lanes) : splat(-kInfinity);
  };
  Floats peaks = splat(-kInfinity);
  for_vectors(count, [&](int64_t at, int64_t lanes) { peaks = maximum(padded(at, lanes), peaks); });
  float peak = peaks[0];
  for (int lane = 1; lane < kLanes; ++lane) peak = peaks[lane] > peak ? peaks[lane] : peak;
  Floats sums{};
  for_vectors(count, [&](int64_t at, int64_t lanes) { sums += exponential(padded(at, lanes) - peak); });
  return peak + __builtin_logf(sum_of_lanes(sums));
}

inline void exp_shifted(float* values, int64_t count, float shift) {
  for_vectors(count, [&](int64_t at, int64_t lanes) {
    store(exponential(load(values + at, lanes) - shift), values + at, lanes);
  });
}

}  // namespace
}  // namespace gloam::kernels
