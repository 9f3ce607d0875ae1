// Saving what training has changed in a narrower precision.
//
// Tuning moves most weights by less than half a step of bfloat16, and by far less than one of FP8. Rounding to the
// nearest would put them back where they were.
#pragma once

#include "formats/safetensors.h"
#include "tensor/box.h"

namespace gloam::ops {

// `part` holds the float32 values of a box of `whole`, and with FP8 their blocks' scales. The result has the type of
// `whole`. The draws are keyed on its name, its type and each element's place, so no cut into boxes changes a bit.
Stored rounded_without_bias(const Stored& part, const Box& box, const TensorInfo& whole);

}  // namespace gloam::ops
