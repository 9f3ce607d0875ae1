// The kernels' threads, which are ATen's own.
#pragma once

#include <cstdint>
#include <functional>

#include "base/range.h"

namespace gloam::kernels {

int64_t thread_count();

// Runs task(0) ... task(count - 1), each on whichever thread is free. No result may depend on which that is.
void parallel_for(int64_t count, const std::function<void(int64_t)>& task);

// Runs `task` on pieces of the rows, cut so that a piece is worth a thread's while.
void parallel_rows(int64_t rows, int64_t width, const std::function<void(Range)>& task);

}  // namespace gloam::kernels
