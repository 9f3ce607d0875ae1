#include "parallel/numa.h"

#include <gtest/gtest.h>
#include <unistd.h>

#include "base/files.h"
#include "base/text.h"

namespace gloam::test {
namespace {

// Four nodes of two processors, as Linux lists them, and one that has only memory.
class Numa : public testing::Test {
 protected:
  void SetUp() override {
    for (int processor = 0; processor < 8; ++processor) {
      fs::create_directories(nodes_ / concat("node", processor % 4) / concat("cpu", processor));
    }
    fs::create_directories(nodes_ / "node10");
    write_file(nodes_ / "node0/cpulist", "0,4\n");
  }
  void TearDown() override { fs::remove_all(nodes_); }

  Processors of(int64_t ranks, int64_t rank, const Processors& allowed = all()) const {
    return processors_of_rank(nodes_, allowed, ranks, rank);
  }
  static Processors all() { return {0, 1, 2, 3, 4, 5, 6, 7}; }

 private:
  fs::path nodes_ = fs::temp_directory_path() / concat("gloam-nodes-", getpid());
};

TEST_F(Numa, RanksShareNodesOrTakeSeveral) {
  EXPECT_EQ(of(4, 3), (Processors{3, 7}));
  EXPECT_EQ(of(8, 2), (Processors{1, 5}));
  EXPECT_EQ(of(8, 3), (Processors{1, 5}));
  EXPECT_EQ(of(2, 1), (Processors{2, 3, 6, 7}));
}

TEST_F(Numa, OnlyAllowedProcessorsCount) {
  EXPECT_EQ(of(2, 1, {1, 3}), (Processors{3}));
  EXPECT_EQ(of(2, 1, {0, 4}), (Processors{0, 4}));
}

TEST_F(Numa, NothingIsBoundWhereSharesWouldBeUneven) {
  EXPECT_EQ(of(3, 0), all());
  EXPECT_EQ(of(2, 0, {0, 1, 4}), (Processors{0, 1, 4}));
  EXPECT_EQ(processors_of_rank("/no/such/folder", all(), 2, 0), all());
}

}  // namespace
}  // namespace gloam::test
