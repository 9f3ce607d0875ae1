// The kernels that were linked into this module.
#pragma once

#include <vector>

#include "kernels/cuda/problem.h"

namespace gloam::kernels::cuda {

inline std::vector<KernelEntry>& registry() {
  static std::vector<KernelEntry> entries;
  return entries;
}

}  // namespace gloam::kernels::cuda
