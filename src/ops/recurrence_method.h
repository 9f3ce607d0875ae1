// What each implementation of ops::recurrence is given, and what it supplies.
#pragma once

#include "ops/attention.h"

namespace gloam::ops {

// The order of the differentiable inputs. Without the delta rule, the betas have a width of 0.
enum RecurrenceInput : uint8_t { kQueries, kKeys, kValues, kLogDecays, kBetas };

// All that is not differentiable. The output has a row for each token, and after those the kept states.
struct RecurrencePlan {
  Runs runs;
  Tensor initial;
  std::vector<int64_t> state_rows;  // for each run, or -1
  Shape out_shape;
};

// The backward pass is given only the inputs, and sweeps forward again for the states.
struct RecurrenceMethod {
  Tensor (*forward)(const Tensors& inputs, const RecurrencePlan& plan);
  Tensors (*backward)(const Tensors& inputs, const Tensor& gradient, const RecurrencePlan& plan);
};

}  // namespace gloam::ops
