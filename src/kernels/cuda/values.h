// Reading and writing values and vectors of them, on the device.
#pragma once

#include <numbers>

#include "kernels/cuda/primitives.h"

namespace gloam::kernels::cuda {

inline constexpr float kLog2E = std::numbers::log2e_v<float>;
inline constexpr float kInfinity = INFINITY;

GLOAM_DEVICE float first_of(Pair pair) { return from_bits(pair << 16U); }
GLOAM_DEVICE float second_of(Pair pair) { return from_bits(pair & 0xFFFF0000U); }
GLOAM_DEVICE float widen(BFloat16 value) { return first_of(value.bits); }
GLOAM_DEVICE BFloat16 narrow(float value) { return {static_cast<uint16_t>(pack(value, 0))}; }

// Moved by one instruction, if it has 16 bytes or fewer.
template <typename Value, int kCount>
struct alignas(sizeof(Value) * kCount) Vector {
  Value values[kCount];
};

// The address must be aligned for the type.
template <typename Loaded>
GLOAM_DEVICE Loaded load(const void* from) {
  return *static_cast<const Loaded*>(from);
}
template <typename Stored>
GLOAM_DEVICE void store(void* to, const Stored& value) {
  *static_cast<Stored*>(to) = value;
}

template <typename Value>
GLOAM_DEVICE Value* row_of(const RowsOf<Value>& rows, int64_t row) {
  return rows.data + row * rows.stride;
}
template <typename Value>
GLOAM_DEVICE Value* row_of(const HeadsOf<Value>& heads, int64_t token, int64_t head) {
  return heads.data + token * heads.token_stride + head * heads.head_stride;
}

template <typename Value>
GLOAM_DEVICE Value smaller(Value one, Value other) {
  return other < one ? other : one;
}

GLOAM_DEVICE int lane_index() { return thread_index() % kWarp; }
GLOAM_DEVICE int warp_index() { return thread_index() / kWarp; }

// Over groups of `kLanes` neighbouring lanes, each of which gets the result.
template <int kLanes = kWarp>
GLOAM_DEVICE float sum_over_lanes(float value) {
  GLOAM_UNROLL
  for (int mask = 1; mask < kLanes; mask *= 2) value += shuffle_xor(value, mask);
  return value;
}
template <int kLanes = kWarp>
GLOAM_DEVICE float max_over_lanes(float value) {
  GLOAM_UNROLL
  for (int mask = 1; mask < kLanes; mask *= 2) value = fmaxf(value, shuffle_xor(value, mask));
  return value;
}

}  // namespace gloam::kernels::cuda
