#include "kernels/cuda/dequantize.h"
#include "kernels/cuda/kernel.h"
#include "kernels/cuda/scales.h"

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
      const auto value = [&](int code) { return decode_float8(codes[index].values[code]) * row_scales[index]; };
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

// Whether each word is eight neighbours of one group, whose values are stored together.
bool is_regular(const DecodeNibbles& problem) {
  const Nibbles& matrix = problem.matrix;
  const auto start = static_cast<int64_t>(reinterpret_cast<uintptr_t>(problem.out.data) / sizeof(BFloat16));
  const int64_t offsets =
      start | problem.out.stride | problem.out_spacing | problem.columns | matrix.first_input | matrix.group_size;
  return !matrix.format.packs_outputs && matrix.groups == nullptr && offsets % kWide == 0;
}

// A thread takes `kCodes` neighbours of one row.
template <int kCodes>
struct NibbleDecoder {
  using Problem = DecodeNibbles;
  static constexpr int kThreads = 8 * kWarp;
  struct Shared {};

  static bool fits(const Problem& problem, const Card& /*card*/) { return is_regular(problem) == (kCodes == kWide); }
  static constexpr int blocks_of_matrix(const Problem& problem) {
    return static_cast<int>((int64_t{problem.rows} * (problem.columns / kCodes) + kThreads - 1) / kThreads);
  }
  static int64_t blocks(const Problem& problem) { return int64_t{problem.matrices} * blocks_of_matrix(problem); }

  template <typename Value>
  GLOAM_DEVICE static Value element(const Matrix& matrix, int64_t start, int64_t row, int64_t column) {
    return static_cast<const Value*>(matrix.data)[start + row * matrix.row_stride + column * matrix.column_stride];
  }

  GLOAM_DEVICE static float scale_at(const Matrix& scales, int64_t start, int64_t output, int64_t group) {
    const int64_t index = start + output * scales.row_stride + group * scales.column_stride;
    return decode_scale(load_scale(scales.data, scales.element, index), scales.element);
  }

  // Of a word that packs outputs.
  GLOAM_DEVICE static uint32_t of_output(uint32_t word, uint32_t order, int64_t output) {
    return word >> (4 * ((order >> (4 * (output % kWide))) & 15U));
  }

  // Of the lowest nibble. E2M1 is decoded as FP8 is.
  GLOAM_DEVICE static float value_of(uint32_t code, bool floats) {
    return floats ? from_bits((code & 8U) << 28U | (code & 7U) << 22U) * 0x1p126F : static_cast<float>(code & 15U);
  }

  GLOAM_DEVICE static void run(const Problem& problem, Shared& /*shared*/) {
    const Nibbles& matrix = problem.matrix;
    const NibbleFormat& format = matrix.format;
    const int index = block_index() / blocks_of_matrix(problem);
    const uint32_t place = static_cast<uint32_t>(block_index() % blocks_of_matrix(problem)) * kThreads + thread_index();
    const uint32_t across = problem.columns / kCodes;
    const int64_t row = place / across;
    const int64_t column = int64_t{place % across} * kCodes;
    if (row >= problem.rows) return;
    const int64_t source = problem.chosen != nullptr ? problem.chosen[index] : 0;
    const int64_t output = matrix.first_output + row;
    const int64_t input = matrix.first_input + column;

    const int64_t words = source * problem.words_spacing;
    const uint32_t codes =
        format.packs_outputs
            ? of_output(element<uint32_t>(matrix.words, words, output / kWide - matrix.first_output / kWide, column),
                        format.order, output)
            : element<uint32_t>(matrix.words, words, row, input / kWide - matrix.first_input / kWide) >>
                  (4 * (input % kWide));
    const int64_t group = matrix.groups != nullptr
                              ? int64_t{matrix.groups[source * problem.groups_spacing + input]}
                              : int64_t{static_cast<uint32_t>(input) / static_cast<uint32_t>(matrix.group_size)};
    float scale = scale_at(matrix.scales, source * problem.scales_spacing, output, group);
    if (matrix.outer != nullptr) scale = format.divides ? scale / matrix.outer[source] : scale * matrix.outer[source];
    float zero = format.floats ? 0 : 8;
    if (matrix.zeros.data != nullptr) {
      const auto word = element<uint32_t>(matrix.zeros, source * problem.zeros_spacing, output / kWide, group);
      zero = value_of(of_output(word + format.zero_bias, format.order, output), false);
    }

    const auto value = [&](uint32_t code) { return (value_of(codes >> (4 * code), format.floats) - zero) * scale; };
    BFloat16* out = row_of(problem.out, row) + index * problem.out_spacing + column;
    if constexpr (kCodes == 1) {
      *out = narrow(value(0));
    } else {
      store(out, Vector<Pair, 4>{{pack(value(0), value(1)), pack(value(2), value(3)), pack(value(4), value(5)),
                                  pack(value(6), value(7))}});
    }
  }
};

const Registration<NibbleDecoder<kWide>> kByWords;
const Registration<NibbleDecoder<1>> kByCodes;
const Registration<Dequantizer<kWide>> kRegular;
const Registration<Dequantizer<1>> kRagged;

}  // namespace
}  // namespace gloam::kernels::cuda
