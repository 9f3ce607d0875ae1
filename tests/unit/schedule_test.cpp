// Pipeline schedules under the strictest reading of NCCL's rules: a rank has one stream, on which a send or a receive
// ends only together with its match. Buffers, more streams and a host that runs ahead can only make that easier.
#include "engine/schedule.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <deque>
#include <functional>
#include <map>
#include <optional>
#include <utility>

namespace gloam::test {
namespace {

struct Transfer {
  int64_t from;
  int64_t to;
  int64_t micro_batch;

  bool operator==(const Transfer&) const = default;
};

using Stream = std::deque<Transfer>;
using Schedule = std::function<std::vector<Item>(Range units, int64_t later_stages)>;

// What a step sends and receives for these items.
Stream transfers_of(const std::vector<Item>& items, Range units, int64_t stage, int64_t stages) {
  Stream stream;
  std::optional<Transfer> held;
  const auto send_held = [&] {
    if (held) stream.push_back(*held);
    held.reset();
  };
  for (const Item& item : items) {
    const bool faces_earlier = item.unit == units.begin && stage > 0;
    const bool faces_later = item.unit + 1 == units.end && stage + 1 < stages;
    if (item.backward) {
      if (faces_later) stream.push_back({stage + 1, stage, item.micro_batch});
      if (faces_earlier) held = {stage, stage - 1, item.micro_batch};
      if (faces_earlier && !item.holds_gradients) send_held();
      continue;
    }
    if (faces_earlier) stream.push_back({stage - 1, stage, item.micro_batch});
    send_held();
    if (faces_later) stream.push_back({stage, stage + 1, item.micro_batch});
  }
  return stream;
}

// How many transfers end before all ranks are done or stuck. The first stage also has the embedding, the last the head.
int64_t count_transfers(const Schedule& schedule, int64_t stages, int64_t layers_each) {
  std::vector<Stream> streams;
  for (int64_t stage = 0; stage < stages; ++stage) {
    const Range units{stage == 0 ? 0 : 1 + stage * layers_each,
                      1 + (stage + 1) * layers_each + (stage + 1 == stages ? 1 : 0)};
    streams.push_back(transfers_of(schedule(units, stages - 1 - stage), units, stage, stages));
  }
  const auto match = [](const Stream& one, const Stream& next) {
    return !one.empty() && !next.empty() && one.front() == next.front();
  };
  for (int64_t count = 0;; ++count) {
    const auto pair = std::ranges::adjacent_find(streams, match);
    if (pair == streams.end()) return count;
    pair[0].pop_front();
    pair[1].pop_front();
  }
}

class PipelineOrder : public testing::TestWithParam<int64_t> {};

TEST_P(PipelineOrder, DeliversEveryMessage) {
  const int64_t stages = GetParam();
  for (const int64_t layers_each : {1, 3}) {
    for (int64_t micro_batches = 0; micro_batches <= 2 * stages + 2; ++micro_batches) {
      SCOPED_TRACE(testing::Message() << micro_batches << " micro-batches through " << layers_each
                                      << " layers a stage");
      const auto count = [&](const Schedule& schedule) { return count_transfers(schedule, stages, layers_each); };
      const int64_t one_way = micro_batches * (stages - 1);
      EXPECT_EQ(count([&](Range units, int64_t) { return inference_schedule(micro_batches, units); }), one_way);
      EXPECT_EQ(count([&](Range units, int64_t later) { return training_schedule(micro_batches, units, later); }),
                2 * one_way);
      for (const bool training : {false, true}) {
        EXPECT_EQ(count([&](Range units, int64_t later) {
                    return schedule_by_unit(micro_batches, units, training, later == 0);
                  }),
                  training ? 2 * one_way : one_way);
      }
    }
  }
}

// Stages take the variants off one link in the order in which they were sent, and a variant that leaves variant 0 must
// find that just before the same unit.
TEST(VariantsSchedule, SharesLayersAndKeepsOneOrderOnEveryLink) {
  const std::vector<int64_t> first_units{7, 5, 2, 7, 3, 2};
  std::vector<int64_t> sent;
  for (const Range units : {Range{0, 3}, Range{3, 5}, Range{5, 8}}) {
    const std::vector<int64_t> arriving = std::exchange(sent, {});
    std::vector<int64_t> received;
    std::map<int64_t, int64_t> next_unit;
    for (const Item& item : variants_schedule(1, units, first_units)) {
      const bool leaves = item.variant > 0 && item.unit == first_units[item.variant];
      const int64_t source = leaves ? 0 : item.variant;
      if (next_unit.emplace(source, units.begin).second && units.begin > 0) received.push_back(source);
      EXPECT_EQ(next_unit[source], item.unit);
      next_unit[item.variant] = item.unit + 1;
      if (item.unit + 1 == units.end) sent.push_back(item.variant);
    }
    EXPECT_EQ(received, arriving);
  }
  EXPECT_EQ(sent, (std::vector<int64_t>{2, 5, 4, 1, 3, 0}));
}

// The last stage sends its first gradients while the one before it sends its second micro-batch.
TEST_P(PipelineOrder, DeadlocksIfGradientsAreSentAtOnce) {
  const int64_t stages = GetParam();
  constexpr int64_t kMicroBatches = 2;
  const auto hasty = [](Range units, int64_t later_stages) {
    std::vector<Item> items = training_schedule(kMicroBatches, units, later_stages);
    for (Item& item : items) item.holds_gradients = false;
    return items;
  };
  EXPECT_EQ(count_transfers(hasty, stages, 1), kMicroBatches * (stages - 1) - 1);
}

INSTANTIATE_TEST_SUITE_P(Stages, PipelineOrder, testing::Values(2, 3, 4, 8));

}  // namespace
}  // namespace gloam::test
