// Gives the CPU's matmuls LibTorch's `brgemm`, and so AMX.
#pragma once

#include "kernels/cpu/matrix_unit.h"

namespace gloam::ops {

// Puts the unit in use if some matmuls on it agree with their reference. If not, it warns, and leaves none in use.
void use_if_right(const kernels::MatrixUnit& unit);

// The same for LibTorch's, once, and only if the instruction set asks for it.
void prepare_matrix_unit();

}  // namespace gloam::ops
