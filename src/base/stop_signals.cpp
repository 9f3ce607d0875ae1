#include "base/stop_signals.h"

#include <atomic>
#include <cstdint>
#include <ctime>
#include <initializer_list>
#include <memory>

namespace gloam {
namespace {

// A terminal signals every rank, and a launcher passes the same signal on. Only a later one is a second Ctrl-C.
constexpr int64_t kEchoMilliseconds = 1000;

std::atomic<int> received = 0;
std::atomic<int64_t> first_interrupt = 0;

void record(int number) {
  received = number;
  if (number != SIGINT) return;
  timespec now{};
  clock_gettime(CLOCK_MONOTONIC, &now);
  const int64_t milliseconds = now.tv_sec * 1000 + now.tv_nsec / 1'000'000;
  int64_t first = 0;
  if (first_interrupt.compare_exchange_strong(first, milliseconds) || milliseconds - first < kEchoMilliseconds) return;
  (void)std::signal(SIGINT, SIG_DFL);
  (void)std::raise(SIGINT);
}

void catch_signal(int number) {
  struct sigaction action{};
  action.sa_handler = record;
  action.sa_flags = SA_RESTART;
  sigaction(number, &action, nullptr);
}

}  // namespace

void catch_stop_signals() {
  for (const int number : {SIGTERM, SIGINT, SIGQUIT, SIGUSR1, SIGUSR2, SIGALRM, SIGXCPU}) catch_signal(number);
  // Under nohup the run is meant to outlive its terminal.
  struct sigaction hangup{};
  sigaction(SIGHUP, nullptr, &hangup);
  if (hangup.sa_handler != SIG_IGN) catch_signal(SIGHUP);
}

void catch_next_interrupt() {
  first_interrupt = 0;
  catch_signal(SIGINT);
}

void with_interrupts_held(const std::function<void()>& work) {
  sigset_t interrupt;
  sigemptyset(&interrupt);
  sigaddset(&interrupt, SIGINT);
  sigset_t before;
  pthread_sigmask(SIG_BLOCK, &interrupt, &before);
  const auto restore = [](const sigset_t* mask) { pthread_sigmask(SIG_SETMASK, mask, nullptr); };
  const std::unique_ptr<sigset_t, decltype(restore)> restoring(&before);
  work();
}

int take_stop_signal() { return received.exchange(0); }

void survive_broken_pipes() { (void)std::signal(SIGPIPE, SIG_IGN); }

}  // namespace gloam
