// Which implementation of the operations runs, and with what resources.
#pragma once

#include <string>

#include "formats/tensor.h"

namespace gloam::ops {

enum class Kernels : uint8_t { kFast, kReference };

// Chooses the kernels for the whole process, until it goes out of scope.
class KernelScope {
 public:
  explicit KernelScope(Kernels kernels);
  KernelScope(const KernelScope&) = delete;
  KernelScope& operator=(const KernelScope&) = delete;
  ~KernelScope();

 private:
  Kernels previous_;
};

// Whether an operation on this tensor takes its tuned CPU kernel, and not its ATen twin.
bool uses_cpu_kernel(const Tensor& tensor);

// Sets the number of threads, and makes large CPU tensors reuse their memory.
void prepare_cpu(int64_t threads);

// "2 threads, avx2"
std::string describe_cpu();

}  // namespace gloam::ops
