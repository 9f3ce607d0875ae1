// Stands in for the compiler's header, so that the loops of `avx512bf16` compile for any processor. They name only this
// one instruction: the compiler cuts their other 16-lane operations into whatever vectors it has.
#pragma once

#include <cstdint>

// NOLINTBEGIN(*-reserved-identifier, *-identifier-naming): the names are Intel's
using __m512 = float __attribute__((vector_size(64)));
using __m512bh = uint32_t __attribute__((vector_size(64)));

// Each lane adds the product of its two high halves, and then that of the low ones.
inline __m512 _mm512_dpbf16_ps(__m512 sum, __m512bh left, __m512bh right) {
  const auto floats = [](__m512bh words) { return __builtin_bit_cast(__m512, words); };
  sum += floats(left & 0xffff0000U) * floats(right & 0xffff0000U);
  return sum + floats(left << 16U) * floats(right << 16U);
}
// NOLINTEND(*-reserved-identifier, *-identifier-naming)
