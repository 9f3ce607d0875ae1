#include "kernels/cpu/sampling.h"

#include <gtest/gtest.h>

#include <cmath>
#include <numeric>

namespace gloam::test {
namespace {

// The weights need not sum to 1. Each count must lie within five standard deviations.
void expect_drawn_by(const std::vector<float>& logits, const kernels::SamplingRule& rule, std::vector<double> weights) {
  constexpr int kDraws = 20000;
  std::vector<double> counts(logits.size());
  for (uint64_t seed = 0; seed < kDraws; ++seed) ++counts[kernels::sample_token(logits, rule, seed).id];
  const double total = std::accumulate(weights.begin(), weights.end(), 0.0);
  for (size_t id = 0; id < logits.size(); ++id) {
    const double share = weights[id] / total;
    EXPECT_NEAR(counts[id], kDraws * share, 5 * std::sqrt(kDraws * share * (1 - share))) << "token " << id;
  }
}

std::vector<float> logits_of(std::vector<float> probabilities) {
  for (float& each : probabilities) each = std::log(each) + 3;
  return probabilities;
}

TEST(SamplingKernel, DrawsFollowTheTemperatureThenTopKThenTopP) {
  const std::vector<float> logits = logits_of({0.1F, 0.4F, 0, 0.05F, 0.3F, 0.15F});
  expect_drawn_by(logits, {.temperature = 0}, {0, 1, 0, 0, 0, 0});
  expect_drawn_by(logits, {.temperature = 1e-300}, {0, 1, 0, 0, 0, 0});
  expect_drawn_by(logits, {.temperature = 1}, {10, 40, 0, 5, 30, 15});
  expect_drawn_by(logits, {.temperature = 0.5}, {100, 1600, 0, 25, 900, 225});
  expect_drawn_by(logits, {.temperature = 1, .top_k = 3}, {0, 40, 0, 0, 30, 15});
  expect_drawn_by(logits, {.temperature = 1, .top_k = 99}, {10, 40, 0, 5, 30, 15});
  expect_drawn_by(logits, {.temperature = 1, .top_p = 0.75}, {0, 40, 0, 0, 30, 15});
  expect_drawn_by(logits, {.temperature = 1, .top_k = 3, .top_p = 0.75}, {0, 40, 0, 0, 30, 0});
  expect_drawn_by(logits, {.temperature = 0.5, .top_p = 0.5}, {0, 1, 0, 0, 0, 0});
}

TEST(SamplingKernel, TiesGoToTheLowerId) {
  expect_drawn_by({1, 2, 2, 2}, {.temperature = 0}, {0, 1, 0, 0});
  expect_drawn_by({1, 2, 2, 2}, {.temperature = 1, .top_k = 2}, {0, 1, 1, 0});
}

TEST(SamplingKernel, TheLogProbabilityIsTemperedAndNotTruncated) {
  const std::vector<float> logits = logits_of({0.2F, 0.8F});
  EXPECT_NEAR(kernels::sample_token(logits, {.temperature = 0}, 0).logprob, std::log(0.8), 1e-6);
  EXPECT_NEAR(kernels::sample_token(logits, {.temperature = 0.5, .top_k = 1}, 0).logprob, std::log(64.0 / 68), 1e-6);
}

TEST(SamplingKernel, ALogitThatIsNotFiniteShows) {
  for (const float bad : {NAN, INFINITY}) {
    for (const size_t place : {0, 17, 36}) {
      std::vector<float> logits(37, 1);
      logits[place] = bad;
      for (const double temperature : {0, 1}) {
        EXPECT_FALSE(std::isfinite(kernels::sample_token(logits, {temperature, 3, 0.5}, 0).logprob));
      }
    }
  }
}

}  // namespace
}  // namespace gloam::test
