// Ends every rank soon after one fails, and sees to it that the first cause is the one message that the user reads.
//
// Each rank has a thread that talks to the store: it counts its own pulse up, checks that of the next rank, and looks
// for a recorded failure. So a rank ends even while its main thread is deep in arithmetic or blocked in a collective.
#pragma once

#include <condition_variable>
#include <mutex>
#include <thread>

#include "parallel/gloo.h"

namespace gloam {

class Watchdog {
 public:
  // The store is a connection of its own, with a short time-out. `hosts` has each rank's machine.
  Watchdog(Store store, int rank, std::vector<std::string> hosts);
  Watchdog(const Watchdog&) = delete;
  Watchdog& operator=(const Watchdog&) = delete;
  ~Watchdog();

  // Prints the message unless another rank failed first, and ends the process.
  [[noreturn]] void fail(const std::string& message, int status);

  // After a failed exchange: which ranks are gone or did not come, by a roll call. Empty if all are waiting.
  std::string find_missing_ranks();

 private:
  void watch();
  void check_in();
  std::string describe(const std::vector<int>& ranks) const;

  Store store_;
  int rank_;
  std::vector<std::string> hosts_;
  int64_t neighbour_pulse_ = -1;
  int silent_polls_ = 0;
  std::mutex failing_;
  std::mutex mutex_;
  std::condition_variable wake_;
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace gloam
