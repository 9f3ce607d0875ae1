// The recurrence in plain ATen and float32, for any device and any widths. Memory is linear in the tokens.
#pragma once

#include "ops/recurrence_method.h"

namespace gloam::ops {

// As the recurrence is defined.
RecurrenceMethod reference_by_tokens();

// As batched matmuls, for devices on which an operation for each token would take far too long.
RecurrenceMethod reference_by_chunks();

}  // namespace gloam::ops
