// Finding out whether a launch needs its barriers.
#pragma once

#include "mock_gpu/mock_gpu.h"

namespace gloam::mock {

// Calls `launch`, and then tries it again from the same memory without each barrier that is not yet known to be needed.
void audit_launch(const std::function<void()>& launch, BarrierNeeds& needs);

}  // namespace gloam::mock
