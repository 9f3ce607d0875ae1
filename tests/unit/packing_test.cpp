#include "data/packing.h"

#include <gtest/gtest.h>

#include "draws.h"

namespace gloam::test {
namespace {

struct Case {
  explicit Case(uint64_t seed) {
    Draws draws(seed);
    ranks = draws.between(1, 6);
    most_tokens = draws.between(1, 100);
    const int64_t longest = draws.between(1, 150);
    lengths.resize(draws.between(0, 40));
    for (int64_t& length : lengths) length = draws.between(1, longest);
    packed = pack(lengths, ranks, most_tokens);
  }

  int64_t tokens(const MicroBatchMembers& micro_batch) const {
    int64_t sum = 0;
    for (const int64_t sample : micro_batch) sum += lengths.at(sample);
    return sum;
  }

  int64_t ranks;
  int64_t most_tokens;
  std::vector<int64_t> lengths;
  std::vector<std::vector<MicroBatchMembers>> packed;
};

void for_many_cases(const std::function<void(const Case&)>& check) {
  for (uint64_t seed = 0; seed < 2000 && !testing::Test::HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    check(Case(seed));
  }
}

TEST(Packing, TakesEachSampleOnceAndGivesAllRanksAsManyMicroBatches) {
  for_many_cases([](const Case& drawn) {
    ASSERT_EQ(std::ssize(drawn.packed), drawn.ranks);
    std::vector<int> uses(drawn.lengths.size());
    for (const std::vector<MicroBatchMembers>& micro_batches : drawn.packed) {
      EXPECT_EQ(micro_batches.size(), drawn.packed.front().size());
      for (const int64_t sample : micro_batches | std::views::join) ++uses.at(sample);
      for (const MicroBatchMembers& micro_batch : micro_batches) EXPECT_TRUE(std::ranges::is_sorted(micro_batch));
    }
    EXPECT_EQ(uses, std::vector<int>(uses.size(), 1));
  });
}

TEST(Packing, KeepsToTheLimitAndLeavesNoTwoMicroBatchesThatWouldFitInOne) {
  for_many_cases([](const Case& drawn) {
    for (const std::vector<MicroBatchMembers>& micro_batches : drawn.packed) {
      for (size_t later = 0; later < micro_batches.size() && !micro_batches[later].empty(); ++later) {
        const int64_t tokens = drawn.tokens(micro_batches[later]);
        EXPECT_TRUE(tokens <= drawn.most_tokens || micro_batches[later].size() == 1);
        for (size_t earlier = 0; earlier < later; ++earlier) {
          EXPECT_GT(drawn.tokens(micro_batches[earlier]) + tokens, drawn.most_tokens);
        }
      }
    }
  });
}

TEST(Packing, LeavesNoSampleWhoseMoveWouldLowerTheHeavierOfTwoRanks) {
  for_many_cases([](const Case& drawn) {
    std::vector<int64_t> loads;
    for (const std::vector<MicroBatchMembers>& micro_batches : drawn.packed) {
      loads.push_back(0);
      for (const MicroBatchMembers& micro_batch : micro_batches) loads.back() += drawn.tokens(micro_batch);
    }
    for (int64_t rank = 0; rank < drawn.ranks; ++rank) {
      for (const int64_t sample : drawn.packed[rank] | std::views::join) {
        EXPECT_GE(std::ranges::min(loads) + drawn.lengths[sample], loads[rank]);
      }
    }
  });
}

TEST(Packing, KeepsEachPairInOneMicroBatchOrDeclines) {
  int64_t packed = 0;
  for_many_cases([&](Case drawn) {
    if (drawn.lengths.size() < 2) return;
    drawn.lengths.resize(drawn.lengths.size() / 2 * 2);
    const std::optional<Packing> pairs = pack_groups(drawn.lengths, 2, drawn.ranks, drawn.most_tokens);
    if (!pairs) return;
    ++packed;
    std::vector<int> uses(drawn.lengths.size());
    for (const std::vector<MicroBatchMembers>& of_rank : *pairs) {
      EXPECT_FALSE(of_rank.front().empty());
      for (const MicroBatchMembers& members : of_rank) {
        EXPECT_LE(drawn.tokens(members), drawn.most_tokens);
        for (const int64_t sample : members) {
          ++uses.at(sample);
          EXPECT_EQ(std::ranges::count(members, sample % 2 == 0 ? sample + 1 : sample - 1), 1);
        }
      }
    }
    EXPECT_EQ(uses, std::vector<int>(uses.size(), 1));
  });
  EXPECT_GT(packed, 100);
}

}  // namespace
}  // namespace gloam::test
