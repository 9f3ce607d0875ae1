#include <gtest/gtest.h>

#include <cmath>
#include <numeric>

#include "draws.h"
#include "engine/batching.h"
#include "kernels/cpu/sampling.h"
#include "model/kv_cache.h"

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

struct Workload {
  int64_t prompts;
  int64_t answers_per_prompt;
  int64_t batch_size;
  int64_t replicas;
};

// Runs answers of 1 to 9 tokens to their ends, and returns the number of prefills.
int64_t run_to_the_end(const Workload& work) {
  std::vector<int64_t> left(work.prompts * work.answers_per_prompt);
  for (int64_t answer = 0; answer < std::ssize(left); ++answer) left[answer] = 1 + answer * 7 % 9;
  Batching batching(work.prompts, work.answers_per_prompt, work.batch_size, work.replicas);
  int64_t prefills = 0;
  int64_t started = 0;
  while (batching.next_step([&](int64_t answer) { return left[answer] == 0; })) {
    int64_t decoding = 0;
    int64_t held = 0;
    for (const Batching::Replica& replica : batching.replicas()) {
      for (const int64_t answer : replica.running) --left[answer];
      decoding += std::ssize(replica.running);
      held += std::ssize(replica.running) + std::ssize(replica.waiting);
      for (const Range answers : replica.prefills) {
        for (int64_t answer = answers.begin; answer < answers.end; ++answer) --left[answer];
        started += answers.size();
        held += answers.size();
        ++prefills;
      }
    }
    EXPECT_LE(decoding, work.batch_size);
    EXPECT_TRUE(held >= work.batch_size || started == std::ssize(left)) << "a place stands empty";
  }
  EXPECT_EQ(left, std::vector<int64_t>(left.size()));
  return prefills;
}

TEST(Batching, EveryAnswerGetsItsTokensAndNoPlaceStandsEmpty) {
  for (const int64_t answers : {1, 3, 20}) {
    for (const int64_t batch_size : {1, 5, 64}) {
      for (const int64_t replicas : {1, 3}) run_to_the_end({7, answers, batch_size, replicas});
    }
  }
}

TEST(Batching, AnswersShareAPrefillUnlessReplicasWouldStandIdle) {
  EXPECT_EQ(run_to_the_end({.prompts = 7, .answers_per_prompt = 20, .batch_size = 5, .replicas = 1}), 7);
  EXPECT_EQ(run_to_the_end({.prompts = 7, .answers_per_prompt = 4, .batch_size = 16, .replicas = 2}), 7);
  EXPECT_EQ(run_to_the_end({.prompts = 1, .answers_per_prompt = 8, .batch_size = 16, .replicas = 2}), 2);
}

TEST(KvCache, KeysSurviveGrowthCopiesAndCompaction) {
  constexpr int64_t kSlots = 5;
  KvCache cache(kSlots);
  const auto table = [&] { return cache.keys(&cache, {}, at::kFloat); };
  std::map<KvCache::Slot, Tensor> expected;
  Draws draws(1);
  int64_t most_tokens = 0;
  for (int round = 0; round < 400; ++round) {
    if (expected.empty()) expected[cache.allocate()] = at::empty({0});
    const KvCache::Slot slot = std::next(expected.begin(), draws.between(0, std::ssize(expected) - 1))->first;
    if (const int64_t choice = draws.between(0, 7); choice == 0) {
      cache.free(slot);
      expected.erase(slot);
    } else if (choice < 3 && std::ssize(expected) < kSlots) {
      expected[cache.copy(slot)] = expected[slot];
    } else {
      Tensor& keys = expected[slot];
      const Tensor added = at::randn({draws.between(1, 50)});
      cache.grow(slot, keys.numel() + added.numel());
      table().narrow(0, cache.first_key(slot) + keys.numel(), added.numel()).copy_(added);
      keys = at::cat({keys, added});
    }
    int64_t tokens = 0;
    for (const auto& [each, keys] : expected) {
      ASSERT_TRUE(table().narrow(0, cache.first_key(each), keys.numel()).equal(keys)) << "round " << round;
      tokens += keys.numel();
    }
    most_tokens = std::max(most_tokens, tokens);
  }
  EXPECT_LT(table().numel(), 2 * most_tokens);
}

}  // namespace
}  // namespace gloam::test
