// How a kernel makes itself known. A kernel is a struct with these members:
//
//   using Problem = ...;
//   static constexpr int kThreads = ...;
//   struct Shared { ... };                                   all of its shared memory, aligned to at most 1,024 bytes
//   static bool fits(const Problem&, const Card&);           of the kernels of one problem, at most one fits
//   static int64_t blocks(const Problem&);
//   GLOAM_DEVICE static void run(const Problem&, Shared&);
//
// and optionally `static constexpr int kResidentBlocks`, the blocks that must fit one multiprocessor's registers.
// With `static Problem completed(const Problem&)` it may add to the problem before each launch.
// Its file ends with `const Registration<Kernel> kName;`.
#pragma once

#include "kernels/cuda/primitives.h"
#include "kernels/cuda/registry.h"

namespace gloam::kernels::cuda {

#ifdef __CUDACC__
template <typename Kernel>
constexpr int kResidentBlocks = [] {
  if constexpr (requires { Kernel::kResidentBlocks; }) {
    return Kernel::kResidentBlocks;
  } else {
    return 1;
  }
}();

template <typename Kernel>
__global__ void __launch_bounds__(Kernel::kThreads, kResidentBlocks<Kernel>)
    entry(const __grid_constant__ typename Kernel::Problem problem) {
  extern __shared__ __align__(1024) unsigned char memory[];
  Kernel::run(problem, *reinterpret_cast<typename Kernel::Shared*>(memory));
}

// Errors are left for the caller to collect with cudaGetLastError.
template <typename Kernel>
void start(const typename Kernel::Problem& problem, int64_t blocks, void* stream) {
  constexpr int kBytes = sizeof(typename Kernel::Shared);
  [[maybe_unused]] static const cudaError_t kAllowed =
      cudaFuncSetAttribute(entry<Kernel>, cudaFuncAttributeMaxDynamicSharedMemorySize, kBytes);
  entry<Kernel>
      <<<static_cast<unsigned>(blocks), Kernel::kThreads, kBytes, static_cast<cudaStream_t>(stream)>>>(problem);
}
#endif

template <typename Kernel>
struct Registration {
  using Problem = Kernel::Problem;

  Registration() noexcept { registry().push_back({Problem::kName, fits, launch}); }

  static bool fits(const void* problem, const Card& card) {
    constexpr int64_t kSharedBytes = sizeof(typename Kernel::Shared);
    return kSharedBytes <= card.shared_bytes && Kernel::fits(*static_cast<const Problem*>(problem), card);
  }

  static void launch(const void* erased, void* stream) {
    const Problem& problem = *static_cast<const Problem*>(erased);
    const int64_t blocks = Kernel::blocks(problem);
    if (blocks == 0) return;
    if constexpr (requires { Kernel::completed(problem); }) {
      start<Kernel>(Kernel::completed(problem), blocks, stream);
    } else {
      start<Kernel>(problem, blocks, stream);
    }
  }
};

}  // namespace gloam::kernels::cuda
