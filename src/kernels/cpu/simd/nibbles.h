// From 4-bit codes to their values, and from those to weights: see kernels/nibbles.h.
#pragma once

#include "kernels/cpu/simd.h"
#include "kernels/cpu/simd/vector.h"

namespace gloam::kernels {
namespace {

// Rows are cut from wide matrices, and each is only a cache line or two.
constexpr int64_t kPrefetchWords = 32;

// A vector is one word, on every instruction set.
template <bool kFloats>
GLOAM_INLINE void unpack_words(const NibbleWords& given, uint32_t order) {
  using Eight = int32_t __attribute__((vector_size(32)));
  using EightWords = uint32_t __attribute__((vector_size(32)));
  using EightFloats = float __attribute__((vector_size(32)));
  const NibbleWords job = given;
  const EightWords shifts = (((EightWords{} + order) >> EightWords{0, 4, 8, 12, 16, 20, 24, 28}) & 15U) * 4U;
  for (int64_t index = 0; index < job.count; ++index) {
    const EightWords codes = (EightWords{} + (job.words[index] + job.bias)) >> shifts;
    if constexpr (kFloats) {
      // From 2 on, a code's bits are those of its float32, but for the exponent's bias.
      const auto size = __builtin_bit_cast(Eight, codes & 7U);
      const Eight bits = ((size + (size > 1 ? 252 : 251)) << 22U) & (size != 0);
      const EightWords values = __builtin_bit_cast(EightWords, bits) | (codes & 8U) << 28U;
      __builtin_memcpy(job.to + 8 * index, &values, sizeof values);
    } else {
      const auto values = __builtin_convertvector(__builtin_bit_cast(Eight, codes & 15U), EightFloats);
      __builtin_memcpy(job.to + 8 * index, &values, sizeof values);
    }
  }
  prefetch(job.words, job.count + kPrefetchWords);
}

inline void unpack_nibbles(const NibbleWords& words, uint32_t order, bool floats) {
  floats ? unpack_words<true>(words, order) : unpack_words<false>(words, order);
}

inline void pick_nibbles(const NibbleWords& given, uint32_t place) {
  const NibbleWords job = given;
  for_vectors(job.count, [&](int64_t at, int64_t lanes) {
    const Words codes = ((load<Words>(job.words + at, lanes) + job.bias) >> (4 * place)) & 15U;
    store(__builtin_convertvector(same_bits<Ints>(codes), Floats), job.to + at, lanes);
  });
}

inline void scale_each(const Scaling& given) {
  const Scaling job = given;
  for_vectors(job.count, [&](int64_t at, int64_t lanes) {
    store((load(job.values + at, lanes) - load(job.zeros + at, lanes)) * load(job.scales + at, lanes), job.values + at,
          lanes);
  });
}

inline void scale_groups(const Scaling& given, int64_t size, int64_t skipped) {
  const Scaling job = given;
  for (int64_t group = 0, begin = 0; begin < job.count; ++group) {
    const int64_t border = (group + 1) * size - skipped;
    const int64_t end = border < job.count ? border : job.count;
    const float zero = job.zeros[group];
    const float scale = job.scales[group];
    float* values = job.values + begin;
    for_vectors(end - begin, [&](int64_t at, int64_t lanes) {
      store((load(values + at, lanes) - zero) * scale, values + at, lanes);
    });
    begin = end;
  }
}

}  // namespace
}  // namespace gloam::kernels
