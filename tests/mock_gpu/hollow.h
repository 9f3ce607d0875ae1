// Operators during a trace. Small tables of integers have their values, since the host sizes its work by them. Other
// tensors have only their shapes, and the host reads each of their values as 1.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

namespace gloam::mock {

// Replaces the arguments on the stack with the results. Returns false, and does nothing, if the operator must run.
bool run_without_values(const c10::OperatorHandle& op, torch::jit::Stack& stack);

}  // namespace gloam::mock
