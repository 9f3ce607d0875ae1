#include <gtest/gtest.h>

#include <cstdlib>

#include "base/arena.h"
#include "base/error.h"
#include "base/files.h"
#include "base/name_pattern.h"
#include "base/range.h"
#include "base/text.h"

namespace gloam::test {
namespace {

TEST(Arena, AlignsBlocksAndKeepsThemApart) {
  Arena arena;
  const auto first = reinterpret_cast<uintptr_t>(arena.allocate(100));
  const auto second = reinterpret_cast<uintptr_t>(arena.allocate(0));
  EXPECT_EQ(first % 64, 0U);
  EXPECT_EQ(second % 64, 0U);
  EXPECT_GE(second, first + 100);
}

TEST(Arena, ReusesTheSmallestGapThatFits) {
  Arena arena;
  void* large = arena.allocate(4096);
  arena.allocate(64);
  void* small = arena.allocate(1024);
  arena.allocate(64);
  arena.release(large);
  arena.release(small);
  EXPECT_EQ(arena.allocate(1000), small);
  EXPECT_EQ(arena.allocate(1000), large);
}

TEST(Arena, JoinsAGapWithBothNeighbours) {
  Arena arena;
  const std::array blocks{arena.allocate(1024), arena.allocate(1024), arena.allocate(1024), arena.allocate(64)};
  for (const size_t index : {0, 2, 1}) arena.release(blocks.at(index));
  EXPECT_EQ(arena.allocate(3072), blocks[0]);
}

// Pages that one step has touched stay resident, so any others that the next one took would add to its peak.
TEST(Arena, RepeatsItsAddressesAcrossSeveralMappings) {
  Arena arena;
  std::array<std::vector<void*>, 2> steps;
  for (std::vector<void*>& blocks : steps) {
    for (int index = 0; index < 6; ++index) blocks.push_back(arena.allocate(size_t{1} << 30U));
    for (void* block : blocks) arena.release(block);
  }
  EXPECT_EQ(steps[0], steps[1]);
}

TEST(Arena, ReportsRunningOut) { EXPECT_THROW(Arena().allocate(size_t{1} << 60U), Error); }

class Files : public testing::Test {
 protected:
  void SetUp() override {
    std::string pattern = testing::TempDir() + "gloam-XXXXXX";
    ASSERT_NE(mkdtemp(pattern.data()), nullptr);
    root_ = pattern;
  }
  void TearDown() override { fs::remove_all(root_); }

  const fs::path& root() const { return root_; }
  int64_t entries() const { return std::distance(fs::directory_iterator(root_), {}); }

 private:
  fs::path root_;
};

TEST_F(Files, PublishReplacesAFolderWhole) {
  const fs::path folder = root() / "adapter";
  begin_staging(folder);
  write_file(staging_path(folder) / "old", "1");
  EXPECT_FALSE(fs::exists(folder));
  publish(folder);

  begin_staging(folder / "");
  write_file(staging_path(folder) / "new", "2");
  EXPECT_EQ(read_file(folder / "old"), "1");
  publish(folder / "");
  EXPECT_EQ(read_file(folder / "new"), "2");
  EXPECT_FALSE(fs::exists(folder / "old"));
  EXPECT_EQ(entries(), 1);
}

TEST_F(Files, StagingClearsAnInterruptedAttempt) {
  const fs::path folder = root() / "adapter";
  begin_staging(folder);
  write_file(staging_path(folder) / "half", "");
  begin_staging(folder);
  EXPECT_TRUE(fs::is_empty(staging_path(folder)));
}

TEST_F(Files, LiesWithinFollowsLinksAndWholeNames) {
  fs::create_directory(root() / "model");
  fs::create_directory_symlink(root() / "model", root() / "link");
  EXPECT_TRUE(lies_within(root() / "link/out", root() / "model"));
  EXPECT_FALSE(lies_within(root() / "model-tuned", root() / "model"));
}

TEST(NamePattern, MatchesWholePartsInARow) {
  const std::string name = "model.layers.12.mlp.gate_proj.weight";
  for (const char* text :
       {"layers.12", "layers.9-12.mlp", "12-12", "layers.*.mlp", "*_proj", "layers.1[0-3]", "weight"}) {
    EXPECT_TRUE(NamePattern(text).matches(name)) << text;
  }
  for (const char* text :
       {"layers.1", "layers.13-20", "layers.12-9", "mlp.gate", "layers.mlp", "model.*.mlp", "mlp.", "12-"}) {
    EXPECT_FALSE(NamePattern(text).matches(name)) << text;
  }
}

TEST(Text, FormatsNumbers) {
  EXPECT_EQ(grouped_digits(1234567), "1,234,567");
  EXPECT_EQ(grouped_digits(-123), "-123");
  EXPECT_EQ(counted(1, "sample"), "1 sample");
  EXPECT_EQ(counted(1000, "sample"), "1,000 samples");
  EXPECT_EQ(human_bytes(1023), "1023 B");
  EXPECT_EQ(human_bytes(0x1.8p30), "1.5 GiB");
  EXPECT_EQ(human_duration(59.6), "1:00");
  EXPECT_EQ(human_duration(3723), "1:02:03");
}

TEST(Text, SplitsAndLists) {
  EXPECT_EQ(join(split("a,,b", ','), "|"), "a||b");
  EXPECT_EQ(list_some(split("a,b,c,d,e,f,g", ',')), "a, b, c, d, e and 2 more");
}

TEST(Text, SuggestsTheNearestWord) {
  const std::vector<std::string> options{"zero", "lora-rank", "steps"};
  EXPECT_EQ(suggestion("stpes", options), " Did you mean steps?");
  EXPECT_EQ(suggestion("rank", options), " Did you mean lora-rank?");
  EXPECT_EQ(suggestion("rank", {}), "");
  EXPECT_EQ(suggestion("merge", options), "");
}

TEST(Range, IsCutWithoutGaps) {
  EXPECT_EQ(pieces({2, 9}, 4), (std::vector<Range>{{2, 6}, {6, 9}}));
  EXPECT_EQ(share(7, 3, 0), (Range{0, 3}));
  EXPECT_EQ(share(7, 3, 2), (Range{5, 7}));
  EXPECT_TRUE(share(2, 3, 2).empty());
}

}  // namespace
}  // namespace gloam::test
