// Grouped matmuls on Hopper with stacks of quantised matrices, which are decoded on their way to the tensor cores.
// A weight has the bits that dequantize.h would give it.
#pragma once

#include "kernels/cuda/problem.h"
#include "kernels/matrix.h"

namespace gloam::kernels::cuda {

enum class Code : uint8_t {
  kFloat8,    // e4m3
  kFloat4,    // E2M1, with the first in the low half of a byte
  kInteger4,  // packed likewise, with a zero point of 8
};

// Consecutive rows that meet the same member.
struct MemberRows {
  int32_t first_row;
  int32_t count;
  int32_t member;
};

// Outward: out = [x | low_rank] [W | B]'. Inward: out = [x | low_rank] [W ; A]. W is a member of each stack, one above
// the other.
struct CodedMatmul {
  static constexpr std::string_view kName = "quantised experts' matmul";
  static constexpr int kMostStacks = 2;
  static constexpr int kSideMultiple = 128;
  static constexpr int kCodesToAScale = 16;  // neighbours in a row, at least
  static constexpr int kMostRows = 288;      // as many as there are registers for
  static constexpr int kRowMultiple = 32;    // a part costs as if it had the next multiple of this

  // All are contiguous, and the codes start at a multiple of 16 bytes.
  struct Stack {
    const uint8_t* codes = nullptr;       // [members, outer, inner]
    const void* scales = nullptr;         // [members, scale_rows, scale_columns]
    const float* outer_scales = nullptr;  // [members], or null
  };

  Code code = Code::kFloat8;
  Element scale_element = Element::kFloat32;
  bool divides = false;  // by the outer scales
  bool inward = false;
  int32_t outer = 0;  // of one member of one stack
  int32_t inner = 0;
  int32_t scale_rows = 0;
  int32_t scale_columns = 0;
  int32_t row_shift = 0;  // 2^shift rows share a scale
  int32_t column_shift = 0;
  int32_t stack_count = 0;
  Stack first{};
  Stack second{};

  // Rows start at multiples of 16 bytes, and the rank is a multiple of 8.
  RowsOf<const BFloat16> x{};
  RowsOf<const BFloat16> low_rank{};
  const BFloat16* factors = nullptr;  // B: [members, all outer, rank]. A: [members, rank, inner].
  int32_t rank = 0;
  RowsOf<BFloat16> out{};

  const MemberRows* parts = nullptr;  // of at most kMostRows
  int32_t part_count = 0;
  int32_t multiprocessors = 0;
  int32_t rows = 0;

  // The kernel fills these in.
  TileMap x_map{};
  TileMap low_rank_map{};

  constexpr int depth() const { return inward ? stack_count * outer : inner; }
  constexpr int width() const { return inward ? inner : stack_count * outer; }
};

}  // namespace gloam::kernels::cuda
