// What CUDA asks of an operator's arguments, and when it makes the host wait.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

namespace gloam::mock {

// Throws if CUDA would refuse the arguments for where they are.
void check_devices(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments);

bool makes_host_wait(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments);

}  // namespace gloam::mock
