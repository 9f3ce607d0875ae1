#include <torch/csrc/distributed/c10d/HashStore.hpp>

#include "device/uploader.h"
#include "engine/schedule.h"
#include "gpu/on_gpu.h"
#include "parallel/backlog.h"
#include "parallel/device_channel.h"

namespace gloam::test {
namespace {

// The first source passes through every pinned buffer more than once, and the others are cuts as ranks make them.
TEST(Uploader, BringsEveryByteAfterTheMemorysLastUse) {
  const Tensor large = at::randint(256, {9000, 32768}, at::kByte);
  const Tensors sources{large, large.narrow(1, 5, 777), at::randn({3, 7}), at::empty({0, 7})};
  Uploader uploader(gpu()->device());
  Tensors destinations;
  for (const Tensor& source : sources) {
    destinations.push_back(at::empty(source.sizes(), source.options().device(gpu()->device())));
  }
  for (int turn = 0; turn < (on_real_card() ? 200 : 1); ++turn) destinations[0].fill_(1);
  uploader.start(sources, destinations).get();
  uploader.hand_over();
  for (size_t index = sources.size(); index-- > 0;) {
    EXPECT_TRUE(destinations[index].cpu().equal(sources[index])) << index;
  }
}

TEST(ScheduleByUnit, VisitsEachUnitOnceEachWay) {
  for (const bool ends_with_head : {false, true}) {
    std::vector<int64_t> visits;
    std::map<int64_t, std::vector<std::pair<int64_t, bool>>> path_of_micro_batch;
    for (const Item& item : schedule_by_unit(3, {2, 5}, /*training=*/true, ends_with_head)) {
      if (visits.empty() || visits.back() != item.unit) visits.push_back(item.unit);
      path_of_micro_batch[item.micro_batch].emplace_back(item.unit, item.backward);
    }
    EXPECT_EQ(visits, (std::vector<int64_t>{2, 3, 4, 3, 2}));
    const std::vector<std::pair<int64_t, bool>> path{{2, false}, {3, false}, {4, false},
                                                     {4, true},  {3, true},  {2, true}};
    for (const int64_t micro_batch : {0, 1, 2}) EXPECT_EQ(path_of_micro_batch[micro_batch], path);
  }
}

// One GPU can hold only a group of one, which still shows that NCCL loads, connects and moves bytes, and that its
// stream waits for the arithmetic and the arithmetic for it.
TEST(Nccl, RunsTheCollectivesOfOneRank) {
  DeviceChannel channel(gpu()->device(),
                        [] { return gpu()->module().connect(c10::make_intrusive<c10d::HashStore>(), 0, 1); });
  const int turns = on_real_card() ? 200 : 1;
  const Tensor values = at::randint(1000, {on_real_card() ? 1 << 24 : 3 << 19}, at::kFloat);
  const Tensor reduced = to_gpu(values);
  const Tensor gathered = at::empty_like(reduced);
  const Tensor received = at::empty_like(reduced);
  const auto run = [&](Communicator& gpus, c10::Stream stream) {
    gpus.all_reduce(reduced, Reduction::kSum, stream);
    gpus.all_gather(reduced.view(at::kByte), gathered.view(at::kByte), stream);
    gpus.exchange({{gathered.view(at::kByte), 0}}, {{received.view(at::kByte), 0}}, stream);
  };
  for (const int round : {1, 2}) {  // the first also connects, by when the GPU is idle
    for (int turn = 0; turn < turns; ++turn) reduced.add_(1);
    channel.start({reduced, gathered, received}, run).wait();
    EXPECT_TRUE(received.cpu().equal(values + round * turns));
    EXPECT_TRUE(is_waiting_for_ranks());
    backlog().drop_ended();
    EXPECT_FALSE(is_waiting_for_ranks());
  }
}

}  // namespace
}  // namespace gloam::test
