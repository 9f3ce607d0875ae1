// Which implementation of the operations runs, and with what resources.
#pragma once

#include <string>

#include "tensor/tensor.h"

namespace gloam::ops {

enum class Kernels : uint8_t { kFast, kReference };

// Chooses the kernels for the whole process, until it goes out of scope. `type` is that of the run's activations.
class KernelScope {
 public:
  explicit KernelScope(Kernels kernels, at::ScalarType type = at::kFloat);
  KernelScope(const KernelScope&) = delete;
  KernelScope& operator=(const KernelScope&) = delete;
  ~KernelScope();

 private:
  Kernels previous_;
  at::ScalarType previous_type_;
};

bool is_bfloat16_run();

// Whether an operation on this tensor takes its tuned CPU kernel, and not its ATen twin.
bool uses_cpu_kernel(const Tensor& tensor);

// Whether it may take a GPU kernel. Those round their operands to bfloat16, and so serve only a tensor or a run of
// that type.
bool uses_gpu_kernel(const Tensor& tensor);

// Warns, once for each `what`, that a GPU kernel does not fit: "sparse attention over 32 + 16 channels".
void note_twin(const std::string& what);

// Sets the number of threads, and makes large CPU tensors reuse their memory.
void prepare_cpu(int64_t threads);

// "2 threads, avx2", or "NVIDIA H100, CUDA kernels"
std::string describe_device();

}  // namespace gloam::ops
