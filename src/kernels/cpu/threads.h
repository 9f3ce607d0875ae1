// The kernels' threads, which are ATen's own.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "base/range.h"

namespace gloam::kernels {

int64_t thread_count();

// Runs task(i) for each i of the stretches. A thread starts with a stretch of its own, the same one in every call, and
// then helps with the others. No result may depend on which thread takes a task.
void parallel_stretches(std::span<const Range> stretches, const std::function<void(int64_t)>& task);

// Runs task(0) ... task(count - 1) in order, each on whichever thread is free.
inline void parallel_for(int64_t count, const std::function<void(int64_t)>& task) {
  parallel_stretches(std::array{Range{0, count}}, task);
}

// For tasks of about one size, whose memory lies in their order. That memory then stays in one core's caches from loop
// to loop, and no core's prefetcher takes lines that another is writing. Both are dear where cores share no cache.
inline void parallel_shares(int64_t count, const std::function<void(int64_t)>& task) {
  parallel_stretches(pieces({0, count}, std::max<int64_t>(ceil_div(count, thread_count()), 1)), task);
}

// 0 ... count - 1, in an order that puts neighbours far apart. Tasks that must go longest first take their heads so.
inline std::vector<int64_t> spread_order(int64_t count) {
  const int64_t stretch = ceil_div(count, thread_count());
  std::vector<int64_t> order;
  for (int64_t first = 0; first < stretch; ++first) {
    for (int64_t index = first; index < count; index += stretch) order.push_back(index);
  }
  return order;
}

// Runs `task` on pieces of the rows, cut so that a piece is worth a thread's while.
inline void parallel_rows(int64_t rows, int64_t width, const std::function<void(Range)>& task) {
  constexpr int64_t kFewestElements = 8192;
  constexpr int64_t kMostElements = 131072;
  constexpr int64_t kTasksPerThread = 16;
  const int64_t elements =
      std::clamp(rows * width / (kTasksPerThread * thread_count()), kFewestElements, kMostElements);
  const int64_t step = ceil_div(elements, std::max<int64_t>(width, 1));
  parallel_shares(ceil_div(rows, step),
                  [&](int64_t index) { task({index * step, std::min((index + 1) * step, rows)}); });
}

}  // namespace gloam::kernels
