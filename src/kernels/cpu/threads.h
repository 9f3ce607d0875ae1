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
inline void parallel_rows(int64_t rows, int64_t width, const std::function<void(Range)>& task) {
  constexpr int64_t kFewestElements = 8192;
  constexpr int64_t kMostElements = 131072;
  constexpr int64_t kTasksPerThread = 16;
  const int64_t elements =
      std::clamp(rows * width / (kTasksPerThread * thread_count()), kFewestElements, kMostElements);
  const int64_t step = ceil_div(elements, std::max<int64_t>(width, 1));
  parallel_for(ceil_div(rows, step), [&](int64_t index) { task({index * step, std::min((index + 1) * step, rows)}); });
}

}  // namespace gloam::kernels
