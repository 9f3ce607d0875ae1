// What gloam relies on ATen to do on a GPU. Passing on a card too, these show that the mock behaves as CUDA does.
#include <ATen/CPUGeneratorImpl.h>
#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>

#include "gpu/on_gpu.h"

namespace gloam::test {
namespace {

bool holds(const Tensor& tensor, const Tensor& expected) { return !tensor.is_cpu() && tensor.cpu().equal(expected); }

TEST(Device, RefusesTensorsOfTheCpu) {
  const Tensor host = at::ones({2, 2});
  Tensor device = to_gpu(host);
  EXPECT_THROW(device + host, c10::Error);
  EXPECT_THROW(host.add_(device), c10::Error);
  EXPECT_THROW(device.mm(host), c10::Error);
  EXPECT_THROW(at::cat({device, host}), c10::Error);
  EXPECT_THROW(device.index_select(0, at::arange(1)), c10::Error);
  EXPECT_THROW(host.index({to_gpu(at::arange(1))}), c10::Error);
  EXPECT_THROW(at::ones({}).add_(device.sum()), c10::Error);
  EXPECT_THROW(device.normal_(0, 1, at::detail::getDefaultCPUGenerator()), c10::Error);
}

TEST(Device, TakesScalarsAndIndicesFromTheCpu) {
  Tensor device = to_gpu(at::zeros({3})) + at::ones({});
  device.index_put_({at::arange(1)}, 5);
  EXPECT_TRUE(holds(device.index({at::arange(2)}), at::tensor({5.0F, 1.0F})));
}

TEST(Device, KeepsViewsAndOutputsAliased) {
  const Tensor whole = to_gpu(at::zeros({2, 2}));
  whole.t()[1].add_(1);
  Tensor row = whole[0];
  at::mul_out(row, whole[1], to_gpu(at::full({2}, 3.0)));
  EXPECT_TRUE(holds(whole.view({4}), at::tensor({0.0F, 3.0F, 0.0F, 1.0F})));

  Tensor grown = at::empty({0}, whole.options());
  at::cat_out(grown, {whole[0], whole[1]});
  EXPECT_TRUE(holds(grown, whole.cpu().flatten()));
  EXPECT_TRUE(holds(grown.resize_({9}).narrow(0, 0, 4), whole.cpu().flatten()));
}

TEST(Device, DifferentiatesAsTheCpuDoes) {
  const auto gradient = [](const Tensor& input) {
    const Tensor x = input.detach().requires_grad_();
    const Tensor mixed = at::conv1d(at::silu(x), x.narrow(2, 0, 2)).softmax(2);
    at::layer_norm(mixed.matmul(mixed.transpose(1, 2)), {3}).select(2, 0).sum().backward();
    return x.grad().cpu();
  };
  const Tensor input = at::randn({3, 4, 5}, at::kDouble);
  EXPECT_TRUE(is_close(gradient(to_gpu(input)), gradient(input), kFloat32Sums));
}

TEST(Device, MultipliesBFloat16IntoFloat32) {
  const Tensor x = at::randn({8, 8}).to(at::kBFloat16);
  const Tensor expected = x.to(at::kDouble).mm(x.to(at::kDouble));
  const Tensor product = at::mm(to_gpu(x), to_gpu(x), at::kFloat);
  EXPECT_TRUE(is_close(product.cpu(), expected, kFloat32Sums));
  EXPECT_TRUE(is_close(at::addmm(product, to_gpu(x), to_gpu(x), at::kFloat).cpu(), 2 * expected, kFloat32Sums));
}

TEST(Device, CopiesFromPinnedMemoryOnAnotherStream) {
  const Tensor pinned = at::empty({4}, at::TensorOptions().pinned_memory(true)).fill_(2);
  EXPECT_TRUE(pinned.is_pinned());
  EXPECT_TRUE(at::ones({4}).pin_memory().is_pinned());
  const c10::impl::VirtualGuardImpl runtime(gpu()->device().type());
  const Tensor device = at::empty({4}, gpu()->device());
  c10::Event copied(gpu()->device().type());
  {
    const c10::StreamGuard guard(runtime.getNewStream(gpu()->device()));
    device.copy_(pinned, /*non_blocking=*/true);
    copied.record(guard.current_stream());
  }
  copied.block(runtime.getStream(gpu()->device()));
  EXPECT_TRUE(holds(device, pinned));
}

TEST(Device, CountsItsMemory) {
  const Tensor held = at::empty({1 << 20}, gpu()->device()).add(1);
  EXPECT_GE(gpu()->module().peak_bytes(), 2 * held.nbytes());
  EXPECT_LE(gpu()->module().free_bytes(), gpu()->facts().memory_bytes - held.nbytes());
}

TEST(Device, CountsWaitsOfTheHost) {
  const Tensor device = to_gpu(at::ones({3}));
  const auto waits = [](const std::function<void()>& work) { return gpu()->module().count_waits(work); };
  EXPECT_EQ(waits([&] { device.copy_(at::ones({3}).pin_memory(), /*non_blocking=*/true).add_(1).cumsum(0); }), 0);
  EXPECT_GE(waits([&] { device.sum().item(); }), 1);
  EXPECT_GE(waits([&] { device.cpu(); }), 1);
  EXPECT_GE(waits([&] { device.index({device > 0}); }), 1);
}

TEST(Device, RefusesWhatLibTorchCannotGroup) {
  const Tensor ends = index_tensor({3, 8}, gpu()->device(), at::kInt);
  const auto ones = [](const Shape& shape) { return to_gpu(at::ones(shape, at::kBFloat16)); };
  EXPECT_TRUE(holds(at::_grouped_mm(ones({8, 16}), ones({2, 16, 8}), ends), at::full({8, 8}, 16, at::kBFloat16)));
  EXPECT_THROW(at::_grouped_mm(ones({8, 12}), ones({2, 12, 8}), ends), c10::Error);
  EXPECT_THROW(at::_grouped_mm(ones({8, 24}).narrow(1, 1, 16), ones({2, 16, 8}), ends), c10::Error);
  EXPECT_THROW(at::_grouped_mm(ones({8, 16}), ones({2, 16, 8}), ends.to(at::kLong)), c10::Error);
  EXPECT_THROW(at::_grouped_mm(ones({8, 16}), ones({2, 16, 8}), ends, std::nullopt, at::kFloat), c10::Error);
}

}  // namespace
}  // namespace gloam::test
