// Ends every rank soon after one fails, and sees to it that the first cause is the one message that the user reads.
//
// Each rank has a thread that talks to the store: it counts its own pulse up, checks that of the next rank, and looks
// for a recorded failure. So a rank ends even while its main thread is deep in arithmetic or blocked in a collective.
// A call to a store whose host is stopped or cut off never returns, so a second thread watches the first.
//
// Exchanges between GPUs have no time-out of their own. A third thread asks the GPU which have ended, and a fourth
// keeps their time, since the third may be blocked in the driver along with the main thread.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>

#include "parallel/gloo.h"
#include "parallel/launch.h"

namespace gloam {

class Watchdog {
 public:
  // The store is a connection of its own.
  Watchdog(Store store, Launch launch);
  Watchdog(const Watchdog&) = delete;
  Watchdog& operator=(const Watchdog&) = delete;
  ~Watchdog();

  // Begins to watch, once all ranks have joined. `hosts` has each rank's machine.
  void start(std::vector<std::string> hosts);

  // From now on, also ends the process if an exchange between GPUs fails or takes longer than `timeout`.
  void watch_gpus(std::chrono::milliseconds timeout);

  // Ends the process if another rank has failed.
  void heed_failure();

  // Prints the message unless another rank failed first, and ends the process.
  [[noreturn]] void fail(const std::string& message, int status);

  // After a failed exchange: blames the ranks that a roll call finds gone or busy, or if all are waiting, `cause`.
  [[noreturn]] void fail_after_roll_call(const std::string& cause, int status);

 private:
  bool hosts_store() const { return launch_.rank == 0 && launch_.rank_hosts_store; }
  bool pause();
  void watch_ranks();
  void watch_store();
  void probe_backlog();
  void time_backlog(std::chrono::milliseconds timeout);
  void check_in();
  std::string find_missing_ranks();
  bool speaks_without_store() const;
  std::string describe_lost_store() const;
  [[noreturn]] void end(bool speak, const std::string& message, int status);
  std::string describe(const std::vector<int>& ranks) const;

  Store store_;
  Launch launch_;
  std::vector<std::string> hosts_;
  int64_t neighbour_pulse_ = -1;
  int silent_polls_ = 0;
  std::atomic<int> unanswered_polls_ = 0;
  std::mutex failing_;
  std::mutex ending_;
  std::mutex mutex_;
  std::condition_variable wake_;
  bool stopping_ = false;
  std::vector<std::thread> threads_;
};

}  // namespace gloam
