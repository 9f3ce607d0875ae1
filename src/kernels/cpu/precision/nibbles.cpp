// A matrix is read along its words in memory. A *run* is so the weights of one output, or those of one input.
#include "kernels/cpu/precision/nibbles.h"

#include <algorithm>

#include "kernels/cpu/threads.h"
#include "kernels/cpu/tiles.h"

namespace gloam::kernels {
namespace {

// Words whose rows are runs.
struct Runs {
  Matrix words;
  bool packed_along;  // a word holds eight codes of one run, and not one code of each of eight
  uint32_t order;
  uint32_t bias;
  bool floats;

  // Both indices count codes, from the first word's first.
  void read(int64_t run, Range codes, float* to) const {
    thread_local std::vector<uint32_t> gathered;
    thread_local Scratch whole_words;
    const Range used = packed_along ? Range{codes.begin / kCodesInWord, ceil_div(codes.end, kCodesInWord)} : codes;
    const auto* from = static_cast<const uint32_t*>(words.address(packed_along ? run : run / kCodesInWord, used.begin));
    if (words.column_stride != 1) {
      gathered.resize(used.size());
      for (int64_t index = 0; index < used.size(); ++index) gathered[index] = from[index * words.column_stride];
      from = gathered.data();
    }
    if (!packed_along) {
      return simd().pick_nibbles({from, used.size(), bias, to}, (order >> (4 * (run % kCodesInWord))) & 15U);
    }
    const bool is_whole = codes.size() == used.size() * kCodesInWord;
    float* values = is_whole ? to : whole_words.reserve(used.size() * kCodesInWord);
    simd().unpack_nibbles({from, used.size(), bias, values}, order, floats);
    if (!is_whole) std::copy_n(values + codes.begin % kCodesInWord, codes.size(), to);
  }
};

// The zero points and the scales along a run: of one output's groups, or of one group's outputs.
class Factors {
 public:
  Factors(const Nibbles& matrix, bool by_output, Range along)
      : matrix_(matrix),
        scales_(by_output ? matrix.scales : matrix.scales.transposed()),
        zeros_{by_output ? matrix.zeros : matrix.zeros.transposed(), !by_output, matrix.format.order,
               matrix.format.zero_bias, false},
        along_(along) {
    thread_local Scratch storage;
    zeros = storage.reserve(2 * along.size());
    scales = zeros + along.size();
    if (matrix.zeros.data == nullptr) std::fill_n(zeros, along.size(), matrix.format.floats ? 0.0F : 8.0F);
  }

  void load(int64_t run) {
    thread_local Scratch widened;
    if (std::exchange(run_, run) == run) return;
    if (matrix_.zeros.data != nullptr) zeros_.read(run, along_, zeros);
    const float* own = as_float32(scales_.block({run, run + 1}, along_), widened).data;
    const float outer = matrix_.outer != nullptr ? *matrix_.outer : 1;
    const int64_t count = along_.size();
    if (matrix_.format.divides) {
      for (int64_t index = 0; index < count; ++index) scales[index] = own[index] / outer;
    } else {
      for (int64_t index = 0; index < count; ++index) scales[index] = own[index] * outer;
    }
  }

  float* zeros;
  float* scales;

 private:
  const Nibbles& matrix_;
  Matrix scales_;
  Runs zeros_;
  Range along_;
  int64_t run_ = -1;
};

void scale_outputs(const Nibbles& matrix, int64_t output, Range inputs, Factors& factors, float* values) {
  factors.load(output);
  if (matrix.groups == nullptr) {
    return simd().scale_groups({values, inputs.size(), factors.zeros, factors.scales}, matrix.group_size,
                               inputs.begin % matrix.group_size);
  }
  for (int64_t index = 0; index < inputs.size(); ++index) {
    const int32_t group = matrix.groups[inputs.begin + index];
    values[index] = (values[index] - factors.zeros[group]) * factors.scales[group];
  }
}

}  // namespace

void read_nibbles(const Matrix& from, float* to, int64_t stride) {
  const auto& matrix = *static_cast<const Nibbles*>(from.data);
  const NibbleFormat& format = matrix.format;
  const bool by_output = matrix.words.column_stride == 1;
  const Runs runs{by_output ? matrix.words : matrix.words.transposed(), by_output != format.packs_outputs,
                  format.packs_outputs ? format.order : kInOrder, 0, format.floats};
  const int64_t into_word = (format.packs_outputs ? matrix.first_output : matrix.first_input) % kCodesInWord;
  const int64_t first_run = from.row_blocks.origin;
  const Range along = Range{0, from.columns}.shifted(from.column_blocks.origin);
  // These two are counted in the whole matrix.
  const Range places = along.shifted(by_output ? matrix.first_input : matrix.first_output);
  const Range groups = matrix.groups != nullptr
                           ? Range{0, matrix.scales.columns}
                           : Range{places.begin / matrix.group_size, ceil_div(places.end, matrix.group_size)};
  Factors factors(matrix, by_output, by_output ? groups : places);
  for (int64_t run = first_run; run < first_run + from.rows; ++run, to += stride) {
    runs.read(runs.packed_along ? run : run + into_word, runs.packed_along ? along.shifted(into_word) : along, to);
    if (by_output) {
      scale_outputs(matrix, matrix.first_output + run, places, factors, to);
      continue;
    }
    const int64_t input = matrix.first_input + run;
    factors.load(matrix.groups != nullptr ? matrix.groups[input] : input / matrix.group_size);
    simd().scale_each({to, from.columns, factors.zeros, factors.scales});
  }
}

void decode_nibbles(const Matrix& codes, const Matrix& values) {
  constexpr int64_t kRowsAtOnce = 64;
  const std::vector<Range> bands = pieces({0, codes.rows}, kRowsAtOnce);
  parallel_for(std::ssize(bands), [&](int64_t band) {
    thread_local Scratch storage;
    const InRows rows = as_float32(codes.row_block(bands[band]), storage);
    write_rows(rows.data, rows.stride, values.row_block(bands[band]));
  });
}

}  // namespace gloam::kernels
