// ATen on the mock device.
#pragma once

namespace gloam::mock {

// Gives the device each operator that the CPU has a kernel for, and those that only CUDA has and gloam uses.
void register_operators();

}  // namespace gloam::mock
