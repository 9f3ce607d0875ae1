// Decoding 4-bit matrices. Each operand is one that Nibbles::matrix gave, or a part of it.
#pragma once

#include "kernels/nibbles.h"

namespace gloam::kernels {

// As `read_rows`, on this thread.
void read_nibbles(const Matrix& from, float* to, int64_t stride);

// The whole of it, into float32 or bfloat16.
void decode_nibbles(const Matrix& codes, const Matrix& values);

}  // namespace gloam::kernels
