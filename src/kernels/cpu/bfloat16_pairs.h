// Operands for processors that multiply bfloat16. Two neighbours along the depth share the word that would hold one
// float, so the float32 code moves and tiles them as a matrix of half the depth. An odd depth ends in a zero.
#pragma once

#include <string_view>

#include "kernels/cpu/tiles.h"

namespace gloam::kernels {

inline bool multiplies_pairs() { return simd().paired_tiles.multiply_strip != nullptr; }

// Whether pairs are faster in the tiles too, and not only on the matrix unit.
inline bool tiles_gain_by_pairs() { return multiplies_pairs() && std::string_view(simd().name) != kMatrixUnitSet; }

// Any [rows, depth] matrix as a left operand: in place if it is that already, and otherwise rounded into `storage`.
InRows as_pairs(const Matrix& matrix, Scratch& storage);

// Any [depth, columns] matrix as a right operand.
Panels pack_paired_panels(const Matrix& matrix, Scratch& storage);

// The two operands of `multiply_tiles`, as pairs or as float32.
inline InRows left_operand(const Matrix& matrix, bool paired, Scratch& storage) {
  return paired ? as_pairs(matrix, storage) : as_float32(matrix, storage);
}
inline Panels right_operand(const Matrix& matrix, bool paired, Scratch& storage) {
  return paired ? pack_paired_panels(matrix, storage) : pack_panels(matrix, storage);
}

}  // namespace gloam::kernels
