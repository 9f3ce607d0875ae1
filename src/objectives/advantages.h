// From rewards to advantages. Both are [prompts, answers], float64, and a reward that no function gave is NaN.
#pragma once

#include "tensor/tensor.h"

namespace gloam {

// Whose standard deviation an advantage is divided by.
enum class Scaling : uint8_t { kGroup, kBatch, kNone };

// [prompts], boolean: whether a group's rewards are all equal, so that it teaches nothing.
Tensor idle_groups(const Tensor& rewards);

// Over the last dimension, with Bessel's correction. It is NaN for fewer than two rewards.
Tensor deviations(const Tensor& rewards);

// They are exactly 0 in an idle group, and for an answer with no reward.
Tensor advantages_of(const Tensor& rewards, Scaling scaling);

}  // namespace gloam
