#include "ops/backend.h"

#include <ATen/Parallel.h>
#include <c10/core/CPUAllocator.h>

#include <set>

#include "base/arena.h"
#include "base/log.h"
#include "device/gpu.h"
#include "kernels/cpu/idle_threads.h"
#include "kernels/cpu/simd.h"
#include "kernels/cpu/threads.h"

namespace gloam::ops {
namespace {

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

  // oneDNN, which ATen's bfloat16 matmuls use on some processors, keeps only the address.
  c10::DeleterFnPtr raw_deleter() const override {
    return [](void* freed) {
      if (!arena().release(freed)) c10::GetDefaultCPUAllocator()->raw_deallocate(freed);
    };
  }

  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }
};

}  // namespace

bool Backend::uses_gpu_kernel(const Tensor& tensor) const {
  return kernels == Kernels::kFast && gpu() != nullptr && !tensor.is_cpu() &&
         (type == at::kBFloat16 || tensor.scalar_type() == at::kBFloat16);
}

void warn_of_reference(const std::string& what) {
  static std::set<std::string> noted;
  if (noted.insert(what).second) {
    log::warning(what, " has no kernel for ", gpu()->facts().name, ", and runs on its slower reference.");
  }
}

void prepare_cpu(int64_t threads) {
  static auto* const kAllocator = new ArenaAllocator;
  c10::SetCPUAllocator(kAllocator, /*priority=*/1);
  at::set_num_threads(static_cast<int>(threads));
  if (threads > 1) kernels::adapt_idle_threads();
}

std::string Backend::describe() const {
  if (gpu() != nullptr) {
    if (kernels == Kernels::kReference) return gpu()->facts().name + ", reference kernels";
    return gpu()->facts().name +
           (type == at::kBFloat16 ? ", CUDA kernels" : ", reference kernels: the CUDA ones need --dtype bfloat16");
  }
  return concat(counted(kernels::thread_count(), "thread"), ", ",
                kernels == Kernels::kFast ? kernels::simd().name : "reference kernels");
}

}  // namespace gloam::ops
