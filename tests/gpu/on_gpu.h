// What the tests of the GPU kernels share. They run both on a card and on the mock, whose kernels are emulated.
#pragma once

#include "device/gpu.h"
#include "mock_gpu/mock_gpu.h"
#include "unit/checks.h"

namespace gloam::test {

// Null on a real card.
mock::MockGpu* mock_gpu();

// Whether a test can afford large sizes.
inline bool on_real_card() { return mock_gpu() == nullptr; }

inline bool on_hopper() { return gpu()->facts().card.capability == 90; }

Tensor to_gpu(const Tensor& tensor);

// Normal values on the GPU, as a view into a larger tensor of NaN, so that a read beside a row shows in the result.
// Rows are aligned to 16 bytes if their size is a multiple of that.
Tensor gpu_noise(const Shape& shape, at::ScalarType type = at::kBFloat16, double deviation = 1);

int64_t launches_of(std::string_view problem);

// Expects `work` to launch a kernel for each of these problems, and not to make the host wait. It runs
// twice, since a kernel proves itself when it is first used.
void expect_launches(const std::vector<std::string_view>& problems, const std::function<void()>& work);

// On the mock, expects each launch of `work` to write the same in any order of its threads, and each of their barriers
// to be needed: without it, some launch must go wrong. Keep the sizes small, but such that every loop repeats.
void expect_needs_every_barrier(const std::function<void()>& work);

}  // namespace gloam::test
