#include "gpu/on_gpu.h"

#include <cmath>

namespace gloam::test {

mock::MockGpu* mock_gpu() { return dynamic_cast<mock::MockGpu*>(&gpu()->module()); }

Tensor to_gpu(const Tensor& tensor) { return tensor.to(gpu()->device()); }

Tensor gpu_noise(const Shape& shape, at::ScalarType type, double deviation) {
  constexpr int64_t kMargin = 16;
  Shape padded = shape;
  padded.back() += 2 * kMargin;
  return to_gpu(at::full(padded, NAN, type)).narrow(-1, kMargin, shape.back()).copy_(at::randn(shape).mul_(deviation));
}

int64_t launches_of(std::string_view problem) {
  const auto found = gpu()->launches().find(problem);
  return found == gpu()->launches().end() ? 0 : found->second;
}

void expect_launches(const std::vector<std::string_view>& problems, const std::function<void()>& work) {
  work();
  std::map<std::string_view, int64_t> before;
  for (const std::string_view problem : problems) before[problem] = launches_of(problem);
  EXPECT_EQ(gpu()->module().count_waits(work), 0) << "the host waited for the GPU";
  for (const auto& [problem, count] : before) EXPECT_GT(launches_of(problem), count) << "no launch of " << problem;
}

void expect_needs_every_barrier(const std::function<void()>& work) {
  if (on_real_card()) GTEST_SKIP() << "only the emulator can take out a barrier";
  work();  // the kernels prove themselves, at sizes too large to audit
  const mock::BarrierNeeds needs = mock_gpu()->audit_barriers(work);
  EXPECT_FALSE(needs.empty());
  for (const auto& [site, needed] : needs) EXPECT_TRUE(needed) << "nothing went wrong without the barrier at " << site;
}

}  // namespace gloam::test
