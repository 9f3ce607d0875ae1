// The exchanges that this rank has queued on its GPU and that are not known to have ended. The host does not wait for
// one, but blocks at some later read of the GPU, so only this list shows that a rank is waiting for others.
#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <mutex>
#include <optional>

namespace gloam {

class Backlog {
 public:
  // Whether an exchange has ended. It throws if that has failed.
  using Probe = std::function<bool()>;

  // The exchange counts from before `queue` runs, since that may itself wait for other ranks.
  void add(const std::function<Probe()>& queue);

  // A probe may block for as long as another thread is blocked in the GPU's driver. It holds up no other call here.
  void drop_ended();

  // Exchanges are numbered as they are added.
  std::optional<int64_t> oldest() const;

 private:
  mutable std::mutex mutex_;
  std::deque<Probe> probes_;
  int64_t begun_ = 0;
  int64_t ended_ = 0;
};

// That of this process. One thread adds to it, and one drops from it.
Backlog& backlog();

}  // namespace gloam
