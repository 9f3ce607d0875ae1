#include "kernels/cpu/idle_threads.h"

#include <chrono>
#include <csignal>
#include <mutex>
#include <thread>
#include <utility>

#include "base/machine.h"
#include "kernels/cpu/openmp.h"

namespace gloam::kernels {
namespace {

using std::chrono::milliseconds;

// The cores are shared if the threads together wait for them a quarter of the time, in so many spells in a row. One
// long wait may be the host of a virtual machine at work.
constexpr milliseconds kSpell{100};
constexpr milliseconds kMostWaiting = kSpell / 4;
constexpr int kSpells = 3;

// A thread that wakes waits for its core too, so sleeping threads cannot tell when the cores are free again. They try.
constexpr milliseconds kSleepTime = 60 * kSpell;

void wait_until_cores_are_shared() {
  auto waited = time_waiting_for_cores();
  for (int spells = 0; spells < kSpells;) {
    std::this_thread::sleep_for(kSpell);
    const auto before = std::exchange(waited, time_waiting_for_cores());
    spells = waited - before > kMostWaiting ? spells + 1 : 0;
  }
}

// libgomp fixes the length of a spin as it loads, but cuts it short while it has more threads than the process has
// cores. A spare team sees to that, and lasts as long as the thread that started it.
void keep_spare_team(unsigned size) {
  GOMP_parallel([](void*) {}, nullptr, size, 0);
  std::this_thread::sleep_for(kSleepTime);
}

void watch(unsigned spare_team) {
  sigset_t all;
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, nullptr);
  while (true) {
    wait_until_cores_are_shared();
    std::thread(keep_spare_team, spare_team).join();
  }
}

}  // namespace

void adapt_idle_threads() {
  if (environment("OMP_WAIT_POLICY") || environment("GOMP_SPINCOUNT")) return;
  const int unused_cores = omp_get_num_procs() - omp_get_max_threads();
  if (unused_cores < 0) return;  // the spin is short already
  // The spare team takes those and one more. The thread that starts it does not count.
  static std::once_flag started;
  std::call_once(started, [&] { std::thread(watch, unused_cores + 2).detach(); });
}

}  // namespace gloam::kernels
