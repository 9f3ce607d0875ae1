#include "kernels/cpu/idle_threads.h"

#include <chrono>
#include <csignal>
#include <mutex>
#include <thread>

#include "base/machine.h"
#include "kernels/cpu/openmp.h"

namespace gloam::kernels {
namespace {

using std::chrono::milliseconds;

// The cores are shared if the threads together wait for them during a quarter of the time.
constexpr milliseconds kWatchTime{200};
constexpr milliseconds kMostWaiting = kWatchTime / 4;

// A thread that wakes waits for its core too, so sleeping threads cannot tell when the cores are free again. They try.
constexpr milliseconds kSleepTime = 20 * kWatchTime;

bool cores_are_shared() {
  const auto before = time_waiting_for_cores();
  std::this_thread::sleep_for(kWatchTime);
  return time_waiting_for_cores() - before > kMostWaiting;
}

// libgomp fixes the length of a spin as it loads, but cuts it short while it has more threads than the process has
// cores. A spare team sees to that, and lasts as long as the thread that started it.
void keep_spare_team(unsigned cores) {
  GOMP_parallel([](void*) {}, nullptr, cores + 1, 0);
  std::this_thread::sleep_for(kSleepTime);
}

void watch(unsigned cores) {
  sigset_t all;
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, nullptr);
  while (true) {
    if (cores_are_shared()) std::thread(keep_spare_team, cores).join();
  }
}

}  // namespace

void adapt_idle_threads() {
  if (environment("OMP_WAIT_POLICY") || environment("GOMP_SPINCOUNT")) return;
  static std::once_flag started;
  std::call_once(started, [] { std::thread(watch, omp_get_num_procs()).detach(); });
}

}  // namespace gloam::kernels
