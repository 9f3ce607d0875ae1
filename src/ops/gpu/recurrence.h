// KDA's recurrence on the CUDA kernels.
#pragma once

#include <optional>

#include "ops/recurrence_method.h"

namespace gloam::ops {

// Nothing, and a warning, if the kernels do not fit these inputs.
std::optional<RecurrenceMethod> gpu_recurrence(const Tensors& inputs);

}  // namespace gloam::ops
