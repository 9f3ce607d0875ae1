// Intel's AMX, through the `brgemm` that LibTorch exports. Kernels see no header of torch, so ops/matrix_unit.h hands
// it in. It takes the same paired panels as the bfloat16 tiles.
#pragma once

#include "kernels/cpu/tiles.h"

namespace gloam::kernels {

// It takes two of its tiles, of 16 rows each, at once.
inline constexpr int64_t kMatrixUnitRows = 32;

// out += left [rows, depth] times right [depth / 2, columns, 2], both bfloat16. The extent and the strides count
// elements, but the right operand's stride counts pairs.
struct MatrixUnitCall {
  Extent extent;
  const void* left;
  int64_t left_stride;
  const void* right;
  int64_t right_stride;
  float* out;
  int64_t out_stride;
};

struct MatrixUnit {
  void (*multiply)(const MatrixUnitCall&) = nullptr;
  void (*release)() = nullptr;  // gives up this thread's tiles, which another library may configure next
};

// The one in use, whose functions are null if there is none. It may be changed only while no kernel runs.
MatrixUnit& matrix_unit();

// As multiply_tiles, for paired operands that are neither gathered nor folded.
void multiply_on_matrix_unit(const InRows& left, const Panels& right, const OutRows& out, Extent extent, Write write);

}  // namespace gloam::kernels
