#include "kernels/cpu/threads.h"

#include <atomic>
#include <exception>

#include "kernels/cpu/openmp.h"

namespace gloam::kernels {
namespace {

// Tasks that are taken in order. It has two cache lines to itself, since processors fetch them in pairs.
struct alignas(128) Queue {
  std::atomic<int64_t> next = 0;
  int64_t end = 0;
};

struct Job {
  std::span<Queue> queues;
  const std::function<void(int64_t)>* task;
  std::atomic<bool> failed = false;
  std::exception_ptr failure = nullptr;
};

void work(void* argument) {
  Job& job = *static_cast<Job*>(argument);
  const int64_t own = omp_get_thread_num();
  const int64_t count = std::ssize(job.queues);
  try {
    for (int64_t turn = 0; turn < count; ++turn) {
      Queue& queue = job.queues[(own + turn) % count];
      if (queue.next >= queue.end) continue;  // to look is cheaper than to take
      for (int64_t index = queue.next++; index < queue.end; index = queue.next++) (*job.task)(index);
    }
  } catch (...) {
    if (!job.failed.exchange(true)) job.failure = std::current_exception();
  }
}

}  // namespace

int64_t thread_count() { return omp_get_max_threads(); }

void parallel_stretches(std::span<const Range> stretches, const std::function<void(int64_t)>& task) {
  std::vector<Queue> queues(stretches.size());
  int64_t count = 0;
  for (size_t index = 0; index < queues.size(); ++index) {
    queues[index].next = stretches[index].begin;
    queues[index].end = stretches[index].end;
    count += stretches[index].size();
  }
  Job job{.queues = queues, .task = &task};
  if (count > 1) {
    GOMP_parallel(work, &job, 0, 0);
  } else {
    work(&job);
  }
  if (job.failure) std::rethrow_exception(job.failure);
}

}  // namespace gloam::kernels
