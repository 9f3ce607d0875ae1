// Softmax in its several forms. Attention scores have a column for each softmax, so nothing is summed across lanes.
#pragma once

#include "kernels/cpu/simd.h"
#include "kernels/cpu/simd/vector.h"

namespace gloam::kernels {
namespace {

inline void scale_scores(Scores scores, float scale, const uint64_t* visible) {
  const Ints lane_bits = (Ints{} + 1) << lane_numbers();
  for (int64_t key = 0; key < scores.keys; ++key) {
    const uint64_t seen_by = visible != nullptr ? visible[key] : ~uint64_t{0};
    float* row = scores.data + key * scores.width;
    for (int64_t column = 0; column < scores.width; column += kLanes) {
      const Ints seen = lane_bits & static_cast<int32_t>(seen_by >> (column % 64));
      store(seen != 0 ? load(row + column) * scale : splat(-kInfinity), row + column);
    }
  }
}

inline void softmax_step(Scores scores, float* weights, float* peaks, float* sums, float* decay) {
  const int64_t end = scores.keys * scores.width;
  for (int64_t column = 0; column < scores.width; column += kLanes) {
    const Floats old_peak = load(peaks + column);
    Floats peak = old_peak;
    for (int64_t at = column; at < end; at += scores.width) peak = maximum(load(scores.data + at), peak);
    Floats sum{};
    for (int64_t at = column; at < end; at += scores.width) {
      const Floats weight = exponential(load(scores.data + at) - peak);
      store(weight, weights + at);
      sum += weight;
    }
    const Floats shrink = exponential(old_peak - peak);
    store(peak, peaks + column);
    store(load(sums + column) * shrink + sum, sums + column);
    store(shrink, decay + column);
  }
}

inline void softmax_gradient(const SoftmaxGradient& given) {
  const SoftmaxGradient job = given;
  const Scores scores = job.scores;
  for (int64_t column = 0; column < scores.width; column += kLanes) {
    const Floats log_sum = load(job.log_sums + column);
    const Floats delta = load(job.deltas + column);
    for (int64_t at = column; at < scores.keys * scores.width; at += scores.width) {
      const Floats probability = exponential(load(scores.data + at) - log_sum);
      store(probability, job.probabilities + at);
      store(probability * job.scale * (load(job.gradients + at) - delta), job.gradients + at);
    }
  }
}

inline void scale_rows(const Copy& copy, const float* factors) {
  const Copy job = copy;
  for (int64_t row = 0; row < job.rows; ++row) {
    const float* from = static_cast<const float*>(job.from) + row * job.from_stride;
    float* to = static_cast<float*>(job.to) + row * job.to_stride;
    const float factor = factors[row];
    if (factor == 1 && from == to) continue;
    for_vectors(job.columns,
                [&](int64_t at, int64_t lanes) { store(load(from + at, lanes) * factor, to + at, lanes); });
  }
}

inline float log_sum_exp(const float* values, int64_t count, float* largest) {
  const auto padded = [&](int64_t at, int64_t lanes) {
    return lane_numbers() < static_cast<int32_t>(lanes) ? load(values + at, lanes) : splat(-kInfinity);
  };
  Floats peaks = splat(-kInfinity);
  for_vectors(count, [&](int64_t at, int64_t lanes) { peaks = maximum(padded(at, lanes), peaks); });
  float peak = peaks[0];
  for (int lane = 1; lane < kLanes; ++lane) peak = peaks[lane] > peak ? peaks[lane] : peak;
  if (largest != nullptr) *largest = peak;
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
