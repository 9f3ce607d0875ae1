// Vectors of GLOAM_LANES floats, in the vector extension that GCC and clang share.
//
// This folder is compiled once for each instruction set. Everything in it has internal linkage and uses nothing from
// the standard library: an inline function shared with other files could be linked in its AVX-512 form for all.
#pragma once

#include <cstdint>

#define GLOAM_INLINE [[gnu::always_inline]] inline
#define GLOAM_INLINE_LAMBDA __attribute__((always_inline))

namespace gloam::kernels {
namespace {

constexpr int64_t kLanes = GLOAM_LANES;
constexpr int64_t kTileVectors = GLOAM_REGISTERS / 8;  // in a row of a matmul's register tile
constexpr int64_t kPanelWidth = kTileVectors * kLanes;

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using HalfWords = uint16_t __attribute__((vector_size(2 * kLanes)));
using HalfWordPairs = uint16_t __attribute__((vector_size(4 * kLanes)));
using Bytes = uint8_t __attribute__((vector_size(kLanes)));

constexpr float kInfinity = __builtin_inff();

template <typename To, typename From>
GLOAM_INLINE To same_bits(From value) {
  return __builtin_bit_cast(To, value);
}

GLOAM_INLINE Floats splat(float value) { return value - Floats{}; }

// The first `count` lanes from memory, and zeros in the rest.
template <typename Vector = Floats, typename Scalar>
GLOAM_INLINE Vector load(const Scalar* from, int64_t count = kLanes) {
  Vector vector{};
  __builtin_memcpy(&vector, from, count * sizeof(Scalar));
  return vector;
}

template <typename Vector, typename Scalar>
GLOAM_INLINE void store(Vector vector, Scalar* to, int64_t count = kLanes) {
  __builtin_memcpy(to, &vector, count * sizeof(Scalar));
}

// The address may lie outside the array, so it is not formed by pointer arithmetic.
template <typename Scalar>
GLOAM_INLINE void prefetch(const Scalar* array, int64_t index) {
  __builtin_prefetch(same_bits<const void*>(same_bits<uintptr_t>(array) + index * sizeof(Scalar)));
}

// Calls body(offset, lanes) along `count` elements. Inlining makes `lanes` a constant for all but the last call.
template <int64_t Lanes = kLanes, typename Body>
GLOAM_INLINE void for_vectors(int64_t count, const Body& body) {
  int64_t at = 0;
  for (; at + Lanes <= count; at += Lanes) body(at, Lanes);
  if (at < count) body(at, count - at);
}

GLOAM_INLINE Ints lane_numbers() {
  Ints numbers{};
  for (int lane = 0; lane < kLanes; ++lane) numbers[lane] = lane;
  return numbers;
}

GLOAM_INLINE Floats maximum(Floats a, Floats b) { return a > b ? a : b; }

// By halves, which takes the fewest steps.
GLOAM_INLINE float sum_of_lanes(Floats vector) {
#if GLOAM_LANES == 16
  const auto eight = __builtin_shufflevector(vector, vector, 0, 1, 2, 3, 4, 5, 6, 7) +
                     __builtin_shufflevector(vector, vector, 8, 9, 10, 11, 12, 13, 14, 15);
#else
  const Floats eight = vector;
#endif
#if GLOAM_LANES >= 8
  const auto four =
      __builtin_shufflevector(eight, eight, 0, 1, 2, 3) + __builtin_shufflevector(eight, eight, 4, 5, 6, 7);
#else
  const Floats four = eight;
#endif
  return (four[0] + four[2]) + (four[1] + four[3]);
}

// Within 2 ulp on [-60, 88], and NaN for NaN. Below -60 it is 0, which keeps the products that follow clear of
// subnormal numbers and their slow path; beside the 1 that every softmax and sigmoid holds, that loses nothing.
GLOAM_INLINE Floats exponential(Floats x) {
  const Floats bounded = x > 88.0F ? splat(88.0F) : x;
  constexpr float kRounder = 12582912.0F;  // 1.5 * 2^23: adding it leaves the nearest integer in the low bits
  const Floats shifted = bounded * 1.44269504F + kRounder;
  const Floats power = shifted - kRounder;
  const Floats rest = bounded - power * 0.693359375F + power * 2.12194440e-4F;  // ln 2 in two parts
  Floats series = splat(1.0F / 5040);
  series = series * rest + 1.0F / 720;
  series = series * rest + 1.0F / 120;
  series = series * rest + 1.0F / 24;
  series = series * rest + 1.0F / 6;
  series = series * rest + 0.5F;
  series = series * rest + 1.0F;
  series = series * rest + 1.0F;
  const auto scale = same_bits<Floats>((same_bits<Words>(shifted) + 127U) << 23U);
  return x < -60.0F ? Floats{} : series * scale;
}

}  // namespace
}  // namespace gloam::kernels
