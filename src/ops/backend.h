// Which implementation of the operations runs, and with what resources.
#pragma once

#include <string>

#include "tensor/tensor.h"

namespace gloam::ops {

enum class Kernels : uint8_t { kFast, kReference };

class FactorCache;

// Every operation that has kernels is given one, and keeps it for its backward pass.
struct Backend {
  Kernels kernels = Kernels::kFast;
  at::ScalarType type = at::kFloat;  // of the run's activations
  FactorCache* factors = nullptr;    // see ops/gpu/operands.h

  // Whether an operation on this tensor takes its tuned CPU kernel, and not its ATen reference.
  bool uses_cpu_kernel(const Tensor& tensor) const { return kernels == Kernels::kFast && tensor.is_cpu(); }

  // Whether it may take a GPU kernel. Those round their operands to bfloat16, and so serve only a tensor or a run of
  // that type.
  bool uses_gpu_kernel(const Tensor& tensor) const;

  // "2 threads, avx2", or "NVIDIA H100, CUDA kernels"
  std::string describe() const;
};

inline constexpr Backend kFloat32Kernels{Kernels::kFast, at::kFloat};
inline constexpr Backend kBFloat16Kernels{Kernels::kFast, at::kBFloat16};
inline constexpr Backend kReferenceKernels{Kernels::kReference, at::kFloat};

// Warns, once for each `what`, that a GPU kernel does not fit: "sparse attention over 32 + 16 channels".
void warn_of_reference(const std::string& what);

// Sets the number of threads, starts one more that watches how they wait, and makes large CPU tensors reuse their
// memory.
void prepare_cpu(int64_t threads);

}  // namespace gloam::ops
