// Copies that change the type or the layout of a block.
#pragma once

#include "kernels/cpu/simd.h"
#include "kernels/cpu/simd/vector.h"

namespace gloam::kernels {
namespace {

// Blocks are cut from wide matrices, and the processor's own prefetcher cannot guess where their next rows start.
constexpr int64_t kPrefetchRows = 8;

template <typename Loaded, typename From, typename To, typename Convert>
GLOAM_INLINE void convert_rows(const Copy& copy, const Convert& convert) {
  const Copy job = copy;  // a local, which the stores cannot alias
  for (int64_t row = 0; row < job.rows; ++row) {
    const From* from = static_cast<const From*>(job.from) + row * job.from_stride;
    To* to = static_cast<To*>(job.to) + row * job.to_stride;
    for_vectors(job.columns, [&](int64_t at, int64_t lanes) {
      prefetch(from, kPrefetchRows * job.from_stride + at);
      store(convert(load<Loaded>(from + at, lanes)), to + at, lanes);
    });
  }
}

// The value of a small float. It never forms a subnormal float32, which many processors take a slow path for.
// Magnitudes from `FirstSpecial` on are infinite or NaN.
template <unsigned ExponentBits, unsigned MantissaBits, int32_t FirstSpecial>
GLOAM_INLINE Floats decode(Words code) {
  constexpr unsigned kBits = ExponentBits + MantissaBits;
  constexpr int32_t kBias = (1U << (ExponentBits - 1)) - 1;
  constexpr float kSmallest = 1.0F / (1U << (kBias - 1 + MantissaBits));
  const auto magnitude = same_bits<Ints>(code & ((1U << kBits) - 1));
  const Ints normal = (magnitude << (23 - MantissaBits)) + (127 - kBias) * (1 << 23);
  const auto subnormal = same_bits<Ints>(__builtin_convertvector(magnitude, Floats) * kSmallest);
  const Ints finite = magnitude < (1 << MantissaBits) ? subnormal : normal;
  const Ints value = finite | ((magnitude >= FirstSpecial) & 0x7f800000);
  return same_bits<Floats>(same_bits<Words>(value) | (code >> kBits << 31U));
}

inline void copy_float32(const Copy& copy) {
  convert_rows<Floats, float, float>(copy, [](Floats values) { return values; });
}

inline void widen_bfloat16(const Copy& copy) {
  convert_rows<HalfWords, uint16_t, float>(
      copy, [](HalfWords codes) { return same_bits<Floats>(__builtin_convertvector(codes, Words) << 16U); });
}

inline void widen_float16(const Copy& copy) {
  convert_rows<HalfWords, uint16_t, float>(
      copy, [](HalfWords codes) { return decode<5, 10, 0x7c00>(__builtin_convertvector(codes, Words)); });
}

inline void widen_float8(const Copy& copy, float scale) {
  convert_rows<Bytes, uint8_t, float>(copy, [scale](Bytes codes) {
    const auto halfway = __builtin_convertvector(codes, HalfWords);  // in one step, GCC goes lane by lane
    return decode<4, 3, 0x7f>(__builtin_convertvector(halfway, Words)) * scale;
  });
}

// To the nearest, ties to even.
inline void round_to_bfloat16(const Copy& copy) {
  convert_rows<Words, float, uint16_t>(copy, [](Words bits) {
    const Words rounded = (bits + 0x7fffU + ((bits >> 16U) & 1U)) >> 16U;
    const Ints is_nan = same_bits<Ints>(bits & 0x7fffffffU) > 0x7f800000;
    return __builtin_convertvector(is_nan ? Words{} + 0x7fc0U : rounded, HalfWords);
  });
}

// Four rows of eight columns become eight rows of four. Every shuffle stays within a 128-bit half.
GLOAM_INLINE void transpose_4_by_8(const float* from, int64_t from_stride, float* to, int64_t to_stride) {
  using Eight = float __attribute__((vector_size(32)));
  Eight rows[4];
  for (int row = 0; row < 4; ++row) __builtin_memcpy(&rows[row], from + row * from_stride, sizeof(Eight));
  const Eight low01 = __builtin_shufflevector(rows[0], rows[1], 0, 8, 1, 9, 4, 12, 5, 13);
  const Eight high01 = __builtin_shufflevector(rows[0], rows[1], 2, 10, 3, 11, 6, 14, 7, 15);
  const Eight low23 = __builtin_shufflevector(rows[2], rows[3], 0, 8, 1, 9, 4, 12, 5, 13);
  const Eight high23 = __builtin_shufflevector(rows[2], rows[3], 2, 10, 3, 11, 6, 14, 7, 15);
  const Eight columns[4] = {__builtin_shufflevector(low01, low23, 0, 1, 8, 9, 4, 5, 12, 13),
                            __builtin_shufflevector(low01, low23, 2, 3, 10, 11, 6, 7, 14, 15),
                            __builtin_shufflevector(high01, high23, 0, 1, 8, 9, 4, 5, 12, 13),
                            __builtin_shufflevector(high01, high23, 2, 3, 10, 11, 6, 7, 14, 15)};
#pragma GCC unroll 4
  for (int column = 0; column < 4; ++column) {
    const Eight both = columns[column];
    store(__builtin_shufflevector(both, both, 0, 1, 2, 3), to + column * to_stride, 4);
    store(__builtin_shufflevector(both, both, 4, 5, 6, 7), to + (column + 4) * to_stride, 4);
  }
}

inline void transpose_float32(const Copy& copy) {
  const Copy job = copy;
  const auto* from = static_cast<const float*>(job.from);
  auto* to = static_cast<float*>(job.to);
  const int64_t whole_rows = job.rows / 4 * 4;
  const int64_t whole_columns = job.columns / 8 * 8;
  for (int64_t row = 0; row < whole_rows; row += 4) {
    for (int64_t column = 0; column < whole_columns; column += 8) {
#pragma GCC unroll 4
      for (int64_t ahead = kPrefetchRows; ahead < kPrefetchRows + 4; ++ahead) {
        prefetch(from, (row + ahead) * job.from_stride + column);
      }
      transpose_4_by_8(from + row * job.from_stride + column, job.from_stride, to + column * job.to_stride + row,
                       job.to_stride);
    }
  }
  for (int64_t row = 0; row < job.rows; ++row) {
    for (int64_t column = row < whole_rows ? whole_columns : 0; column < job.columns; ++column) {
      to[column * job.to_stride + row] = from[row * job.from_stride + column];
    }
  }
}

}  // namespace
}  // namespace gloam::kernels
