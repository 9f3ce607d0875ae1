#include "ops/backend.h"

#include <ATen/Parallel.h>
#include <c10/core/CPUAllocator.h>

#include "base/arena.h"
#include "base/text.h"
#include "kernels/cpu/simd.h"
#include "kernels/cpu/threads.h"

namespace gloam::ops {
namespace {

Kernels chosen_kernels = Kernels::kFast;

// Never destroyed, since tensors may be freed while the process ends.
Arena& arena() {
  static auto* const kInstance = new Arena;
  return *kInstance;
}

class ArenaAllocator final : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    constexpr size_t kSmallest = size_t{64} << 10U;  // below this, malloc keeps freed memory by itself
    if (bytes < kSmallest) return c10::GetDefaultCPUAllocator()->allocate(bytes);
    void* block = arena().allocate(bytes);
    return {block, block, [](void* freed) { arena().release(freed); }, at::Device(at::kCPU)};
  }

  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }
};

}  // namespace

KernelScope::KernelScope(Kernels kernels) : previous_(std::exchange(chosen_kernels, kernels)) {}

KernelScope::~KernelScope() { chosen_kernels = previous_; }

bool uses_cpu_kernel(const Tensor& tensor) { return chosen_kernels == Kernels::kFast && tensor.is_cpu(); }

void prepare_cpu(int64_t threads) {
  static auto* const kAllocator = new ArenaAllocator;
  c10::SetCPUAllocator(kAllocator, /*priority=*/1);
  at::set_num_threads(static_cast<int>(threads));
}

std::string describe_cpu() {
  return concat(counted(kernels::thread_count(), "thread"), ", ",
                chosen_kernels == Kernels::kFast ? kernels::simd().name : "reference kernels");
}

}  // namespace gloam::ops
