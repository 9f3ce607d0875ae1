#include "kernels/cpu/threads.h"

#include <atomic>
#include <exception>

#include "kernels/cpu/openmp.h"

namespace gloam::kernels {
namespace {

struct Job {
  int64_t count;
  const std::function<void(int64_t)>* task;
  std::atomic<int64_t> next = 0;
  std::atomic<bool> failed = false;
  std::exception_ptr failure = nullptr;
};

void work(void* argument) {
  Job& job = *static_cast<Job*>(argument);
  try {
    for (int64_t index = job.next++; index < job.count; index = job.next++) (*job.task)(index);
  } catch (...) {
    if (!job.failed.exchange(true)) job.failure = std::current_exception();
  }
}

}  // namespace

int64_t thread_count() { return omp_get_max_threads(); }

void parallel_for(int64_t count, const std::function<void(int64_t)>& task) {
  Job job{.count = count, .task = &task};
  if (count > 1) {
    GOMP_parallel(work, &job, 0, 0);
  } else {
    work(&job);
  }
  if (job.failure) std::rethrow_exception(job.failure);
}

}  // namespace gloam::kernels
