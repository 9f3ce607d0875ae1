// Copies that change the type or the layout of a block.
#pragma once

#include "kernels/cpu/simd.h"
#include "kernels/cpu/simd/vector.h"

namespace gloam::kernels {
namespace {

using SignedBytes = int8_t __attribute__((vector_size(kLanes)));
using SignedHalfWords = int16_t __attribute__((vector_size(2 * kLanes)));
using SignedBytePairs = int8_t __attribute__((vector_size(2 * kLanes)));

// The bias of float32's exponent, less that of FP8's.
constexpr uint32_t kRebias = 127 - 7;

// Blocks are cut from wide matrices, and the processor's own prefetcher cannot guess where their next rows start.
constexpr int64_t kPrefetchRows = 8;

template <typename Loaded, typename From, typename To, typename Convert>
GLOAM_INLINE void convert_rows(const Copy& copy, const Convert& convert) {
  const Copy job = copy;  // a local, which the stores cannot alias
  for (int64_t row = 0; row < job.rows; ++row) {
    const From* from = static_cast<const From*>(job.from) + row * job.from_stride;
    To* to = static_cast<To*>(job.to) + row * job.to_stride;
    for_vectors<sizeof(Loaded) / sizeof(From)>(job.columns, [&](int64_t at, int64_t lanes) {
      prefetch(from, kPrefetchRows * job.from_stride + at);
      store(convert(load<Loaded>(from + at, lanes)), to + at, lanes);
    });
  }
}

// Neither of the next two forms a subnormal float32, which many processors take a slow path for.
GLOAM_INLINE Floats decode_float16(Words code) {
  const auto magnitude = same_bits<Ints>(code & 0x7fffU);
  const Ints normal = (magnitude << 13U) + (127 - 15) * (1 << 23);
  const auto subnormal = same_bits<Ints>(__builtin_convertvector(magnitude, Floats) * 0x1p-24F);
  const Ints finite = magnitude < 0x400 ? subnormal : normal;
  const Ints value = finite | ((magnitude >= 0x7c00) & 0x7f800000);
  return same_bits<Floats>(same_bits<Words>(value) | (code >> 15U << 31U));
}

// Read as if it were normal, an FP8 code below 2^-6 gives n = 2^-7 + value / 2. So the value is the lesser of n and
// 2n - 2^-6, for every code.
GLOAM_INLINE Floats float8_magnitude(Words as_if_normal) {
  const auto normal = same_bits<Floats>(as_if_normal);
  const Floats subnormal = normal * 2 - 0x1p-6F;
  return normal < subnormal ? normal : subnormal;
}

GLOAM_INLINE Floats decode_float8(SignedBytes codes) {
  const auto halfway = __builtin_convertvector(codes, SignedHalfWords);  // in one step, GCC goes lane by lane
  const Words shifted = same_bits<Words>(__builtin_convertvector(halfway, Ints)) << 20U;
  const Words magnitude = shifted & (0x7fU << 20U);
  const auto finite = same_bits<Words>(float8_magnitude(magnitude + (kRebias << 23U)));
  const auto not_a_number = same_bits<Words>(magnitude == (0x7fU << 20U)) << 22U;
  return same_bits<Floats>(finite | not_a_number | (shifted & (1U << 31U)));
}

// Leaves the nearest bfloat16, ties to even, in the high half. A NaN stays one only if its low half is below 0x8000.
GLOAM_INLINE Words nearest_bfloat16(Words bits) { return bits + 0x7fffU + ((bits >> 16U) & 1U); }

// Two codes to a lane, since only the product needs 32 bits.
GLOAM_INLINE HalfWordPairs scaled_bfloat16(SignedBytePairs codes, float scale) {
  const HalfWordPairs shifted = __builtin_convertvector(codes, HalfWordPairs) << 4U;
  const HalfWordPairs magnitudes = shifted & (0x7fU << 4U);
  const auto pairs = same_bits<Words>(magnitudes + (kRebias << 7U));
  const auto product = [scale](Words high_half) {
    return nearest_bfloat16(same_bits<Words>(float8_magnitude(high_half) * scale));
  };
  const auto finite =
      same_bits<HalfWordPairs>((product(pairs << 16U) >> 16U) | (product(pairs & 0xffff0000U) & 0xffff0000U));
  return (finite ^ (shifted & 0x8000U)) | same_bits<HalfWordPairs>(magnitudes == (0x7fU << 4U));
}

inline void copy_float32(const Copy& copy) {
  convert_rows<Floats, float, float>(copy, [](Floats values) { return values; });
}

inline void copy_to_panels(const Copy& copy, int64_t panel_stride) {
  const Copy job = copy;
  for_vectors<kPanelWidth>(job.columns, [&](int64_t column, int64_t count) GLOAM_INLINE_LAMBDA {
    const float* from = static_cast<const float*>(job.from) + column;
    float* to = static_cast<float*>(job.to) + column / kPanelWidth * panel_stride;
    for (int64_t row = 0; row < job.rows; ++row, from += job.from_stride, to += job.to_stride) {
      for_vectors(count, [&](int64_t at, int64_t lanes) {
        if (at % kPadding == 0) prefetch(from, kPrefetchRows * job.from_stride + at);
        store(load(from + at, lanes), to + at, lanes);
      });
    }
  });
}

inline void pair_bfloat16_rows(const Copy& copy) {
  const Copy job = copy;
  for (int64_t row = 0; row < job.rows; row += 2) {
    const bool is_whole = row + 1 < job.rows;
    const uint16_t* low = static_cast<const uint16_t*>(job.from) + row * job.from_stride;
    const uint16_t* high = is_whole ? low + job.from_stride : low;
    const uint32_t kept = is_whole ? ~0U : 0xffffU;
    uint32_t* to = static_cast<uint32_t*>(job.to) + row / 2 * job.to_stride;
    for_vectors(job.columns, [&](int64_t at, int64_t lanes) {
      const auto half = [&](const uint16_t* from) {
        prefetch(from, 2 * kPrefetchRows * job.from_stride + at);
        return __builtin_convertvector(load<HalfWords>(from + at, lanes), Words);
      };
      store((half(low) | half(high) << 16U) & kept, to + at, lanes);
    });
  }
}

inline void widen_bfloat16(const Copy& copy) {
  convert_rows<HalfWords, uint16_t, float>(
      copy, [](HalfWords codes) { return same_bits<Floats>(__builtin_convertvector(codes, Words) << 16U); });
}

inline void widen_float16(const Copy& copy) {
  convert_rows<HalfWords, uint16_t, float>(
      copy, [](HalfWords codes) { return decode_float16(__builtin_convertvector(codes, Words)); });
}

inline void widen_float8(const Copy& copy, float scale) {
  convert_rows<SignedBytes, uint8_t, float>(copy, [scale](SignedBytes codes) { return decode_float8(codes) * scale; });
}

inline void round_to_bfloat16(const Copy& copy) {
  convert_rows<Words, float, uint16_t>(copy, [](Words bits) {
    const Ints is_nan = same_bits<Ints>(bits & 0x7fffffffU) > 0x7f800000;
    return __builtin_convertvector(is_nan ? Words{} + 0x7fc0U : nearest_bfloat16(bits) >> 16U, HalfWords);
  });
}

#ifdef __AVX2__
// Codes with one mantissa give products with one mantissa, unless those leave float32's normal range. So the products
// of the first 16 codes, which are the subnormal ones and those of the least exponent, are a table for all.
inline void look_up_float8(const Copy& copy, float scale) {
  using Codes = uint8_t __attribute__((vector_size(32)));
  using SignedCodes = int8_t __attribute__((vector_size(32)));
  using Characters = char __attribute__((vector_size(32)));
  using Values = uint16_t __attribute__((vector_size(64)));
  SignedBytePairs first_codes{};
  for (int code = 0; code < 16; ++code) first_codes[code] = static_cast<int8_t>(code);
  const HalfWordPairs products = scaled_bfloat16(first_codes, scale);
  const auto table = [](HalfWordPairs bytes) {
    const auto half = __builtin_convertvector(bytes, SignedBytePairs);
    return same_bits<Characters>(__builtin_shufflevector(half, half, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14,
                                                         15, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15));
  };
  const Characters low_bytes = table(products);
  const Characters high_bytes = table(products >> 8U);
  convert_rows<Codes, uint8_t, uint16_t>(copy, [&](Codes codes) {
    const Codes magnitude = codes & 0x7fU;
    const Codes as_if_least = (codes & 7U) | 8U;
    const Codes entry = magnitude < as_if_least ? magnitude : as_if_least;
    const auto look_up = [&](Characters bytes) {
      return __builtin_convertvector(same_bits<Codes>(__builtin_ia32_pshufb256(bytes, same_bits<Characters>(entry))),
                                     Values);
    };
    const Values sign_and_exponent =
        (__builtin_convertvector(same_bits<SignedCodes>(codes - entry), Values) << 4U) & 0x8780U;
    return ((look_up(low_bytes) | look_up(high_bytes) << 8U) + sign_and_exponent) |
           __builtin_convertvector(same_bits<SignedCodes>(magnitude == 0x7fU), Values);
  });
}
#endif

inline void float8_to_bfloat16(const Copy& copy, float scale) {
#ifdef __AVX2__
  if (scale > 0x1p-100F && scale < 0x1p100F) return look_up_float8(copy, scale);
#endif
  if (__builtin_isnan(scale) != 0) scale = __builtin_nanf("");  // one whose low half is empty
  convert_rows<SignedBytePairs, uint8_t, uint16_t>(
      copy, [scale](SignedBytePairs codes) { return scaled_bfloat16(codes, scale); });
}

// For finite values.
inline void round_to_float8(const Copy& copy, float scale) {
  convert_rows<Floats, float, uint8_t>(copy, [scale](Floats values) {
    const auto bits = same_bits<Words>(values / scale);
    const auto unbounded = same_bits<Floats>(bits & 0x7fffffffU);
    const Floats magnitude = unbounded < 448.0F ? unbounded : splat(448.0F);
    const auto word = same_bits<Words>(magnitude);
    const Words normal = ((word + 0x7ffffU + ((word >> 20U) & 1U)) >> 20U) - (kRebias << 3U);
    const Words subnormal = same_bits<Words>(magnitude + 0x1p14F) & 0xfU;  // that sum's last bit is worth 2^-9
    const Words code = (magnitude < 0x1p-6F ? subnormal : normal) | (bits >> 31U << 7U);
    return __builtin_convertvector(__builtin_convertvector(code, HalfWords), Bytes);
  });
}

// As integers, magnitudes keep their order, and NaN comes last.
inline float largest_magnitude(const Copy& copy) {
  Ints largest{};
  for (int64_t row = 0; row < copy.rows; ++row) {
    const float* from = static_cast<const float*>(copy.from) + row * copy.from_stride;
    for_vectors(copy.columns, [&](int64_t at, int64_t lanes) {
      prefetch(from, kPrefetchRows * copy.from_stride + at);
      const auto magnitudes = same_bits<Ints>(load<Words>(from + at, lanes) & 0x7fffffffU);
      largest = magnitudes > largest ? magnitudes : largest;
    });
  }
  int32_t peak = 0;
  for (int lane = 0; lane < kLanes; ++lane) peak = largest[lane] > peak ? largest[lane] : peak;
  return same_bits<float>(peak);
}

// Four rows of eight columns become eight rows of four. Every shuffle stays within a 128-bit half.
GLOAM_INLINE void transpose_4_by_8(const float* from, int64_t from_stride, float* to, int64_t to_stride) {
  using Eight = float __attribute__((vector_size(32)));
  Eight rows[4];
#pragma GCC unroll 4
  for (int row = 0; row < 4; ++row) {
    prefetch(from, (row + kPrefetchRows) * from_stride);
    __builtin_memcpy(&rows[row], from + row * from_stride, sizeof(Eight));
  }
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

#if GLOAM_LANES == 16
// Whole cache lines are read and written. Zipping the upper rows with the lower ones four times transposes them.
GLOAM_INLINE void transpose_16_by_16(const float* from, int64_t from_stride, float* to, int64_t to_stride) {
  Floats rows[2][16];
#pragma GCC unroll 16
  for (int64_t row = 0; row < 16; ++row) rows[0][row] = load(from + row * from_stride);
#pragma GCC unroll 4
  for (int64_t stage = 0; stage < 4; ++stage) {
    Floats* zipped = rows[1 - stage % 2];
#pragma GCC unroll 8
    for (int64_t row = 0; row < 8; ++row) {
      const Floats a = rows[stage % 2][row];
      const Floats b = rows[stage % 2][row + 8];
      zipped[2 * row] = __builtin_shufflevector(a, b, 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
      zipped[2 * row + 1] = __builtin_shufflevector(a, b, 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31);
    }
  }
#pragma GCC unroll 16
  for (int64_t row = 0; row < 16; ++row) store(rows[0][row], to + row * to_stride);
}
#endif

template <int64_t Rows, int64_t Columns, auto TransposeBlock>
void transpose_by_blocks(const Copy& copy) {
  const Copy job = copy;
  const auto* from = static_cast<const float*>(job.from);
  auto* to = static_cast<float*>(job.to);
  const int64_t whole_rows = job.rows / Rows * Rows;
  const int64_t whole_columns = job.columns / Columns * Columns;
  for (int64_t row = 0; row < whole_rows; row += Rows) {
    for (int64_t column = 0; column < whole_columns; column += Columns) {
      TransposeBlock(from + row * job.from_stride + column, job.from_stride, to + column * job.to_stride + row,
                     job.to_stride);
    }
  }
  for (int64_t row = 0; row < job.rows; ++row) {
    for (int64_t column = row < whole_rows ? whole_columns : 0; column < job.columns; ++column) {
      to[column * job.to_stride + row] = from[row * job.from_stride + column];
    }
  }
}

inline void transpose_float32(const Copy& copy) {
#if GLOAM_LANES == 16
  if (copy.rows % 16 == 0 && copy.columns % 16 == 0) return transpose_by_blocks<16, 16, transpose_16_by_16>(copy);
#endif
  transpose_by_blocks<4, 8, transpose_4_by_8>(copy);
}

}  // namespace
}  // namespace gloam::kernels
