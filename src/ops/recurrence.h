// The gated linear recurrences of KDA, Gated DeltaNet and Mamba-2, as kernels/cpu/recurrence.h defines them.
#pragma once

#include "ops/attention.h"

namespace gloam::ops {

struct RecurrenceInputs {
  Tensor queries;     // [tokens, key heads, key width]
  Tensor keys;        // the same
  Tensor values;      // [tokens, heads, value width]
  Tensor log_decays;  // [tokens, heads, key width or 1], float32
  Tensor betas{};     // [tokens, heads, 1], float32; undefined without the delta rule
};

// A state is [key width, heads, value width], float32.
struct RecurrenceEnds {
  Tensor initial{};                  // a constant: the state before every run that does not start its sample
  std::vector<int64_t> kept_runs{};  // the runs whose last states are returned
};

struct RecurrenceResult {
  Tensor out;     // [tokens, heads, value width], float32
  Tensor states;  // [kept runs, key width, heads, value width]
};

RecurrenceResult recurrence(const Backend& backend, const RecurrenceInputs& inputs, const Runs& runs,
                            const RecurrenceEnds& ends = {});

// In decoding: token i advances states[slots[i]] in place, with no gradient. `states` is contiguous, float32, and
// [slots, heads, key width, value width]. Returns the output.
Tensor recurrence_step(const Backend& backend, const RecurrenceInputs& inputs, const Tensor& states,
                       const std::vector<int64_t>& slots);

}  // namespace gloam::ops
