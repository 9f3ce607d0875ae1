// Convolutions and recurrences along the samples of a micro-batch. Nothing crosses from one sample into the next. Where
// a sample is cut, by context parallel or by generation, only a few rows or a state cross the cut.
#pragma once

#include "model/micro_batch.h"
#include "ops/recurrence.h"

namespace gloam {

// x: [rows, channels]. weight: [channels, 1, taps]. `owner` tells this convolution's rows apart in the cache.
Tensor convolve_samples(const ops::Backend& backend, const Tensor& x, const Tensor& weight, const Tensor& bias,
                        const MicroBatch& micro_batch, const void* owner);

// Each head of [rows, heads, width] as a unit vector, times `scale`, as the delta rule wants its queries and keys.
Tensor unit_heads(const ops::Backend& backend, const Tensor& heads, double scale);

// Returns [rows, heads, value width], float32.
Tensor recur_samples(const ops::Backend& backend, const ops::RecurrenceInputs& inputs, const MicroBatch& micro_batch,
                     const void* owner);

}  // namespace gloam
