// An optimizer's state may stay in pinned host memory, and visit the device for its update. Neither copy waits.
#pragma once

#include "tensor/tensor.h"

namespace gloam {

// The two moments visit for so many elements at a time.
inline constexpr int64_t kElementsPerVisit = int64_t{1} << 25U;

// The state itself, if it is on that device.
inline Tensor fetch_state(const Tensor& state, at::Device device) {
  return state.to(device, at::kFloat, /*non_blocking=*/true);
}

inline void store_state(const Tensor& state, const Tensor& fetched) {
  if (!fetched.is_same(state)) state.copy_(fetched, /*non_blocking=*/true);
}

}  // namespace gloam
