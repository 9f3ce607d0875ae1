#include "device/cuda/capability.h"

namespace gloam {
namespace {

#if defined(__CUDA_ARCH__) && (__CUDA_ARCH__ != 900 || defined(__CUDA_ARCH_FEAT_SM90_ALL))
__device__ int capability = __CUDA_ARCH__ / 10;
#else
__device__ int capability = 89;  // plain sm_90 has no wgmma
#endif

}  // namespace

int compiled_capability() {
  int value = 0;
  return cudaMemcpyFromSymbol(&value, capability, sizeof value) == cudaSuccess ? value : 0;
}

}  // namespace gloam
