#include <gtest/gtest.h>

#include "draws.h"
#include "engine/batching.h"
#include "model/kv_cache.h"

namespace gloam::test {
namespace {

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
