// Changing the precision of a stored matrix, on the host. The references are Stored::to_float32 and `quantize`.
#pragma once

#include "tensor/stored.h"

namespace gloam::ops {

// The values in float32, bfloat16 or float16. Codes are decoded in float32, and rounded once.
Tensor converted(const Stored& tensor, at::ScalarType type);

// In the next two, `part` is a float32 view of a matrix that is to become FP8, with that matrix's blocks and scales.

// Replaces the scale of each block that the part reaches with the part's largest magnitude there.
void find_block_peaks(const Stored& part);

// The part as FP8 codes.
Stored encoded(const Stored& part);

}  // namespace gloam::ops
