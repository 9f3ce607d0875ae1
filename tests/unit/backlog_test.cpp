#include "parallel/backlog.h"

#include <gtest/gtest.h>

#include <array>

namespace gloam::test {
namespace {

TEST(Backlog, KeepsAnExchangeFromBeforeItIsQueuedUntilItHasEnded) {
  Backlog exchanges;
  std::array<bool, 3> ended{};
  for (const bool& flag : ended) {
    exchanges.add([&] {
      exchanges.drop_ended();
      EXPECT_EQ(exchanges.oldest(), 0);
      return [&flag] { return flag; };
    });
  }
  ended = {true, false, true};
  exchanges.drop_ended();
  EXPECT_EQ(exchanges.oldest(), 1);
  ended[1] = true;
  exchanges.drop_ended();
  EXPECT_EQ(exchanges.oldest(), std::nullopt);
}

TEST(Backlog, PassesAFailureOnAndStillCountsTheRankAsWaiting) {
  Backlog exchanges;
  exchanges.add([] { return []() -> bool { throw std::runtime_error("the peer has closed the connection"); }; });
  EXPECT_THROW(exchanges.drop_ended(), std::runtime_error);
  EXPECT_EQ(exchanges.oldest(), 0);
}

}  // namespace
}  // namespace gloam::test
