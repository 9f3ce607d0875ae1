// What CUDA asks of an operator's arguments, and when it makes the host wait.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

namespace gloam::mock {

// Throws if CUDA would refuse the arguments for where they are.
void check_devices(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments);

// Throws if CUDA would refuse them for their types or strides, though the CPU takes them.
void check_types(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments);

// For an operator that takes lists: whether CUDA handles many of their tensors in one launch.
bool lists_go_together(const c10::FunctionSchema& schema, c10::ArrayRef<c10::IValue> arguments);

bool makes_host_wait(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments);

}  // namespace gloam::mock
