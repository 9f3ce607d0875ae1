#include "parallel/backlog.h"

namespace gloam {

void Backlog::add(const std::function<Probe()>& queue) {
  std::unique_lock lock(mutex_);
  ++begun_;
  lock.unlock();
  Probe probe = queue();
  lock.lock();
  probes_.push_back(std::move(probe));
}

void Backlog::drop_ended() {
  while (true) {
    std::unique_lock lock(mutex_);
    if (probes_.empty()) return;
    const Probe has_ended = probes_.front();  // a copy, so that its event is also destroyed outside the lock
    lock.unlock();
    if (!has_ended()) return;
    const std::scoped_lock again(mutex_);
    probes_.pop_front();
    ++ended_;
  }
}

std::optional<int64_t> Backlog::oldest() const {
  const std::scoped_lock lock(mutex_);
  return ended_ < begun_ ? std::optional(ended_) : std::nullopt;
}

// Never destroyed, since its probes hold events, and the GPU's runtime may end first.
Backlog& backlog() {
  static auto* const kBacklog = new Backlog;
  return *kBacklog;
}

}  // namespace gloam
