// Products on tensor cores: operands are rounded to bfloat16, and summed in float32.
#pragma once

#include "ops/multiply.h"

namespace gloam::ops {

// Any matrix on the GPU in bfloat16, by rows or by columns as it is stored. FP8 is code times scale, rounded once.
Tensor to_bfloat16(const Stored& matrix);

void multiply_on_gpu(const std::vector<Product>& products);

}  // namespace gloam::ops
