// Whole matrices into and out of FP8 blocks. Rows are contiguous, and a matrix may start or end inside a block.
#pragma once

#include "kernels/matrix.h"

namespace gloam::kernels {

// values = codes times their scales, in float32 or rounded once to bfloat16
void dequantize(const Matrix& codes, const Matrix& values);

// For each block that the float32 `values` reach, their largest magnitude in it, which is NaN if any is. `peaks` is
// laid out as the scales of `values` would be.
void find_block_peaks(const Matrix& values, float* peaks);

// codes = float32 values over the codes' scales, to the nearest, ties to even, and at most 448 in magnitude
void quantize(const Matrix& values, const Matrix& codes);

}  // namespace gloam::kernels
