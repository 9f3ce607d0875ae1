#include "kernels/cuda/dequantize.h"
#include "kernels/cuda/kernel.h"
#include "kernels/cuda/values.h"

namespace gloam::kernels::cuda {
namespace {

constexpr int kWide = 8;

// Whether every `kWide` neighbours are aligned, and share a scale.
bool is_regular(const Dequantize& problem) {
  const auto offsets = static_cast<int64_t>(reinterpret_cast<uintptr_t>(problem.codes.data) |
                                            reinterpret_cast<uintptr_t>(problem.out.data) / sizeof(BFloat16));
  return (offsets | problem.codes.stride | problem.out.stride | problem.columns | problem.column_blocks.block |
          problem.column_blocks.origin | problem.codes_spacing | problem.out_spacing) %
             kWide ==
         0;
}

// The code's bits, moved to a float's places, give its value but for the exponents' bias. That holds for subnormal
// codes too.
GLOAM_DEVICE float decode(uint32_t code) {
  if ((code & 0x7FU) == 0x7FU) return NAN;
  return from_bits((code & 0x80U) << 24U | (code & 0x7FU) << 20U) * 0x1p120F;
}

// A thread takes `kCodes` neighbours in each of `kRows` rows, whose loads are under way together.
template <int kCodes>
struct Dequantizer {
  using Problem = Dequantize;
  static constexpr int kThreads = 2 * kWarp;
  static constexpr int kRows = 8;
  struct Shared {};

  static constexpr int blocks_across(const Problem& problem) {
    return (problem.columns + kThreads * kCodes - 1) / (kThreads * kCodes);
  }
  static bool fits(const Problem& problem, const Card& /*card*/) { return is_regular(problem) == (kCodes == kWide); }
  static constexpr int blocks_of_matrix(const Problem& problem) {
    return blocks_across(problem) * ((problem.rows + kRows - 1) / kRows);
  }
  static int64_t blocks(const Problem& problem) { return int64_t{problem.matrices} * blocks_of_matrix(problem); }

  GLOAM_DEVICE static int64_t scale_offset(const ScaleAxis& axis, int index) {
    return static_cast<uint32_t>(axis.origin + index) / static_cast<uint32_t>(axis.block) * axis.stride;
  }

  GLOAM_DEVICE static void run(const Problem& problem, Shared& /*shared*/) {
    const int matrix = block_index() / blocks_of_matrix(problem);
    const int block = block_index() % blocks_of_matrix(problem);
    const int first_row = block / blocks_across(problem) * kRows;
    const int column = (block % blocks_across(problem) * kThreads + thread_index()) * kCodes;
    if (column >= problem.columns) return;
    const int source = problem.chosen != nullptr ? problem.chosen[matrix] : 0;
    const float* scales =
        problem.scales + source * problem.scales_spacing + scale_offset(problem.column_blocks, column);
    Vector<uint8_t, kCodes> codes[kRows];
    float row_scales[kRows];
    GLOAM_UNROLL
    for (int index = 0; index < kRows; ++index) {
      const int row = smaller(first_row + index, problem.rows - 1);
      codes[index] =
          load<Vector<uint8_t, kCodes>>(row_of(problem.codes, row) + source * problem.codes_spacing + column);
      row_scales[index] = scales[scale_offset(problem.row_blocks, row)];
    }
    GLOAM_UNROLL
    for (int index = 0; index < kRows; ++index) {
      if (first_row + index >= problem.rows) break;
      const auto value = [&](int code) { return decode(codes[index].values[code]) * row_scales[index]; };
      BFloat16* out = row_of(problem.out, first_row + index) + matrix * problem.out_spacing + column;
      if constexpr (kCodes == 1) {
        *out = narrow(value(0));
      } else {
        store(out, Vector<Pair, 4>{{pack(value(0), value(1)), pack(value(2), value(3)), pack(value(4), value(5)),
                                    pack(value(6), value(7))}});
      }
    }
  }
};

const Registration<Dequantizer<kWide>> kRegular;
const Registration<Dequantizer<1>> kRagged;

}  // namespace
}  // namespace gloam::kernels::cuda
