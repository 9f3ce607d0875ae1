#include "parallel/watchdog.h"

#include <unistd.h>

#include "base/log.h"
#include "parallel/backlog.h"
#include "parallel/meeting.h"
#include "parallel/world.h"

namespace gloam {
namespace {

using namespace std::chrono_literals;

constexpr auto kPoll = 250ms;
constexpr auto kRollCall = 2s;
constexpr auto kTimeToFallSilent = 2 * kPoll;
constexpr auto kTimeToSpeak = kTimeToFallSilent + 750ms;
constexpr int kMostPollsForAllToLook = 8;
// Silence is counted in polls and not in seconds, so a job that is suspended as a whole does not fail when it goes on.
constexpr int kMostSilentPolls = 60;

const std::string kFailure = "failure";
const std::string kLeaderSilent = "leader silent";
const std::string kRollCallKey = "roll call";

std::string pulse_key(int rank) { return concat("pulse/", rank); }
std::string answer_key(int rank) { return concat("answer/", rank); }

}  // namespace

Watchdog::Watchdog(Store store, Launch launch) : store_(std::move(store)), launch_(std::move(launch)) {}

Watchdog::~Watchdog() {
  {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
  }
  wake_.notify_all();
  for (std::thread& thread : threads_) thread.join();
}

void Watchdog::start(std::vector<std::string> hosts) {
  hosts_ = std::move(hosts);
  threads_.emplace_back(&Watchdog::watch_ranks, this);
  threads_.emplace_back(&Watchdog::watch_store, this);
}

void Watchdog::watch_gpus(std::chrono::milliseconds timeout) {
  threads_.emplace_back(&Watchdog::probe_backlog, this);
  threads_.emplace_back(&Watchdog::time_backlog, this, timeout);
}

// Returns false when it is time to stop.
bool Watchdog::pause() {
  std::unique_lock lock(mutex_);
  return !wake_.wait_for(lock, kPoll, [this] { return stopping_; });
}

void Watchdog::watch_ranks() {
  while (pause()) {
    try {
      check_in();
      unanswered_polls_ = 0;
    } catch (const std::exception&) {
      fail(describe_lost_store(), 1);
    }
  }
}

void Watchdog::watch_store() {
  while (pause()) {
    if (++unanswered_polls_ == kMostSilentPolls) end(speaks_without_store(), describe_lost_store(), 1);
  }
}

void Watchdog::probe_backlog() {
  while (pause()) {
    try {
      backlog().drop_ended();
    } catch (const std::exception& error) {
      fail_after_roll_call(concat(message_of(error), " (", describe({launch_.rank}), ")"), 1);
    }
  }
}

void Watchdog::time_backlog(std::chrono::milliseconds timeout) {
  std::optional<int64_t> oldest;
  int64_t polls = 0;
  while (pause()) {
    const std::optional<int64_t> before = std::exchange(oldest, backlog().oldest());
    polls = oldest && oldest == before ? polls + 1 : 0;
    if (polls * kPoll <= timeout) continue;
    fail_after_roll_call(concat("timed out in an exchange between GPUs on ", describe({launch_.rank}),
                                ", though every rank is alive and waiting. Set NCCL_DEBUG=INFO to see how they are ",
                                "connected, or raise --timeout."),
                         1);
  }
}

void Watchdog::heed_failure() {
  if (store_->check({kFailure})) fail("another rank failed.", 1);
}

void Watchdog::check_in() {
  store_->add(pulse_key(launch_.rank), 1);
  heed_failure();
  if (store_->check({kRollCallKey})) {
    store_->set(answer_key(launch_.rank), std::string(is_waiting_for_ranks() ? "waiting" : "busy"));
  }

  const int neighbour = (launch_.rank + 1) % launch_.size;
  const int64_t pulse = store_->add(pulse_key(neighbour), 0);
  silent_polls_ = std::exchange(neighbour_pulse_, pulse) == pulse ? silent_polls_ + 1 : 0;
  if (silent_polls_ == kMostSilentPolls) {
    fail(concat(describe({neighbour}), " has given no sign of life for ", (kPoll * kMostSilentPolls) / 1s,
                " seconds. It has died, is stopped, or is cut off from the network."),
         1);
  }
}

void Watchdog::fail(const std::string& message, int status) {
  failing_.lock();  // for good: of this rank's threads, only the first goes on
  log::set_quiet(true);
  std::optional<bool> first;
  try {
    first = store_->add(kFailure, 1) == 1;
    // Rank 0 writes the log, and a line of progress must not come after the message.
    if (launch_.rank == 0) store_->add(kLeaderSilent, 1);
    if (*first) wait_until([&] { return store_->check({kLeaderSilent}); }, kTimeToFallSilent / 1.0s);
  } catch (const std::exception&) {
    if (!first) first = speaks_without_store();
  }
  end(first.value_or(true), message, status);
}

// Without the store nobody can know who is first, so each machine's lowest rank speaks, other than the store's host.
bool Watchdog::speaks_without_store() const {
  if (hosts_.empty() || hosts_store()) return true;
  const auto candidates = hosts_.begin() + (launch_.rank_hosts_store ? 1 : 0);
  return std::find(candidates, hosts_.end(), hosts_[launch_.rank]) - hosts_.begin() == launch_.rank;
}

std::string Watchdog::describe_lost_store() const {
  return concat("no answer from ",
                launch_.rank_hosts_store ? describe({0}) : concat("the launcher at ", launch_.master),
                ", which died, is stopped, or is cut off from the network.");
}

void Watchdog::end(bool speak, const std::string& message, int status) {
  ending_.lock();  // for good, too
  if (speak) log::error(message);
  // The store must last until all have looked. And a launcher may kill the other ranks as soon as one exits, so those
  // who do not speak leave time for the message.
  for (int poll = 0; hosts_store() && poll < kMostPollsForAllToLook; ++poll) {
    const bool all_have_looked = store_->add(kFailure, 0) >= launch_.size;
    std::this_thread::sleep_for(kPoll);
    if (all_have_looked) break;
  }
  if (!speak) std::this_thread::sleep_for(kTimeToSpeak);
  _exit(status);
}

void Watchdog::fail_after_roll_call(const std::string& cause, int status) {
  const std::string missing = find_missing_ranks();
  fail(missing.empty() ? cause : missing, status);
}

// Empty if all are waiting.
std::string Watchdog::find_missing_ranks() {
  std::vector<int> gone;
  std::vector<int> busy;
  try {
    store_->set(kRollCallKey, std::string("begun"));
    std::this_thread::sleep_for(kRollCall);
    for (int rank = 0; rank < launch_.size; ++rank) {
      if (rank == launch_.rank) continue;
      if (!store_->check({answer_key(rank)})) {
        gone.push_back(rank);
      } else if (store_->get_to_str(answer_key(rank)) == "busy") {
        busy.push_back(rank);
      }
    }
  } catch (const std::exception&) {
    return describe_lost_store();
  }
  if (!gone.empty()) {
    return concat("no answer from ", describe(gone), ", which died, is stopped, or is cut off from the network.");
  }
  if (busy.empty()) return "";
  return concat("timed out waiting for ", describe(busy), ", which is alive but has not reached the others. ",
                "If it is only slow, raise --timeout.");
}

std::string Watchdog::describe(const std::vector<int>& ranks) const {
  std::vector<std::string> names;
  names.reserve(ranks.size());
  for (const int rank : ranks) names.push_back(concat("rank ", rank, hosts_.empty() ? "" : " on " + hosts_[rank]));
  return list_some(names);
}

}  // namespace gloam
