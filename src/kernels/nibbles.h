// Matrices of 4-bit codes, eight to a 32-bit word. A row is an output, and a column an input. The weight of a code is
//   (its value - its group's zero point) * its group's scale,
// where a group is some inputs of one output.
#pragma once

#include "kernels/matrix.h"

namespace gloam::kernels {

inline constexpr int64_t kCodesInWord = 8;
inline constexpr uint32_t kInOrder = 0x76543210;

struct NibbleFormat {
  bool floats = false;         // a code is E2M1. Otherwise it is an integer, whose zero point is 8 unless it is stored.
  bool packs_outputs = false;  // a word holds eight rows of one column, as those of zero points always do
  uint32_t order = kInOrder;   // for such words: nibble i of this is the place of row i
  uint32_t zero_bias = 0;      // is added to each word of zero points
  bool divides = false;        // the scales are divided by the outer scale, and not multiplied

  bool operator==(const NibbleFormat&) const = default;
};

// A part of such a matrix. Only `words` is cut to it, in whole words.
struct Nibbles {
  NibbleFormat format;
  Matrix words;
  Matrix scales;                    // [outputs, groups]
  Matrix zeros;                     // [outputs / 8, groups] words, or no data
  const int32_t* groups = nullptr;  // of each input, if that is not its index over `group_size`
  const float* outer = nullptr;     // one more scale, of the whole matrix
  int64_t group_size = 0;
  int64_t first_output = 0;
  int64_t first_input = 0;

  // As an operand, which points to this. Its origins follow its cuts, and its strides only say how it lies in memory.
  Matrix matrix(int64_t outputs, int64_t inputs) const {
    const bool by_output = words.column_stride == 1;
    return {const_cast<Nibbles*>(this), Element::kNibble, outputs, inputs, by_output ? 2 : 1, by_output ? 1 : 2};
  }
};

}  // namespace gloam::kernels
