#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/HashStore.hpp>

#include "device/uploader.h"
#include "gpu/on_gpu.h"
#include "train/schedule.h"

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
    std::map<int64_t, std::vector<std::pair<int64_t, bool>>> path_of_pass;
    for (const Item& item : schedule_by_unit(3, {2, 5}, /*training=*/true, ends_with_head)) {
      if (visits.empty() || visits.back() != item.unit) visits.push_back(item.unit);
      path_of_pass[item.pass].emplace_back(item.unit, item.backward);
    }
    EXPECT_EQ(visits, (std::vector<int64_t>{2, 3, 4, 3, 2}));
    const std::vector<std::pair<int64_t, bool>> path{{2, false}, {3, false}, {4, false},
                                                     {4, true},  {3, true},  {2, true}};
    for (const int64_t pass : {0, 1, 2}) EXPECT_EQ(path_of_pass[pass], path);
  }
}

// One GPU can hold only a group of one, which still shows that NCCL loads, connects and moves bytes.
TEST(Nccl, RunsTheCollectivesOfOneRank) {
  const auto backend =
      gpu()->module().make_backend(c10::make_intrusive<c10d::HashStore>(), 0, 1, std::chrono::seconds(60));
  if (!backend) GTEST_SKIP() << "this module's tensors travel through the host";
  const Tensor values = at::randn({100});
  Tensors reduced{to_gpu(values)};
  backend->allreduce(reduced)->wait();
  Tensor sent = reduced[0].view(at::kByte);
  Tensor received = at::empty_like(sent);
  std::vector<int64_t> counts{400};
  backend->alltoall_base(received, sent, counts, counts)->wait();
  EXPECT_TRUE(received.view(at::kFloat).cpu().equal(values));
  backend->shutdown();
}

}  // namespace
}  // namespace gloam::test
