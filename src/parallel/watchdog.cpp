#include "parallel/watchdog.h"

#include <unistd.h>

#include "base/log.h"

namespace gloam {
namespace {

using namespace std::chrono_literals;

constexpr auto kPoll = 250ms;
constexpr auto kRollCall = 2s;
// Silence is counted in polls and not in seconds, so a job that is suspended as a whole does not fail when it goes on.
constexpr int kMostSilentPolls = 60;

const std::string kFailure = "failure";
const std::string kRollCallKey = "roll call";

std::string pulse_key(int rank) { return concat("pulse/", rank); }
std::string answer_key(int rank) { return concat("answer/", rank); }

}  // namespace

Watchdog::Watchdog(Store store, int rank, std::vector<std::string> hosts)
    : store_(std::move(store)), rank_(rank), hosts_(std::move(hosts)), thread_(&Watchdog::watch, this) {}

Watchdog::~Watchdog() {
  {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
  }
  wake_.notify_one();
  thread_.join();
}

void Watchdog::watch() {
  std::unique_lock lock(mutex_);
  while (!wake_.wait_for(lock, kPoll, [this] { return stopping_; })) {
    try {
      check_in();
    } catch (const std::exception&) {
      fail(concat(describe({0}), " or its launcher is gone: its store no longer answers."), 1);
    }
  }
}

void Watchdog::check_in() {
  store_->add(pulse_key(rank_), 1);
  if (store_->check({kFailure})) fail("another rank failed.", 1);
  if (store_->check({kRollCallKey}))
    store_->set(answer_key(rank_), std::string(is_waiting_for_ranks() ? "waiting" : "busy"));

  const int neighbour = (rank_ + 1) % static_cast<int>(hosts_.size());
  const int64_t pulse = store_->add(pulse_key(neighbour), 0);
  silent_polls_ = std::exchange(neighbour_pulse_, pulse) == pulse ? silent_polls_ + 1 : 0;
  if (silent_polls_ == kMostSilentPolls) {
    fail(concat(describe({neighbour}), " has given no sign of life for ", (kPoll * kMostSilentPolls) / 1s,
                " seconds. It has died, is stopped, or is cut off from the network."),
         1);
  }
}

void Watchdog::fail(const std::string& message, int status) {
  failing_.lock();  // for good: of this rank's two threads, only the first goes on
  bool first = true;
  try {
    first = store_->add(kFailure, 1) == 1;
  } catch (const std::exception&) {  // NOLINT(*-empty-catch): without the store nobody can know, so every rank speaks
  }
  if (first) log::error(message);
  // Rank 0 may host the store, which must last until all have looked. And a launcher may kill the other ranks as soon
  // as one exits, so those who were not first leave time for the message.
  if (rank_ == 0 || !first) std::this_thread::sleep_for(3 * kPoll);
  _exit(status);
}

std::string Watchdog::find_missing_ranks() {
  std::vector<int> gone;
  std::vector<int> busy;
  try {
    store_->set(kRollCallKey, std::string("begun"));
    std::this_thread::sleep_for(kRollCall);
    for (int rank = 0; rank < std::ssize(hosts_); ++rank) {
      if (rank == rank_) continue;
      if (!store_->check({answer_key(rank)})) {
        gone.push_back(rank);
      } else if (store_->get_to_str(answer_key(rank)) == "busy") {
        busy.push_back(rank);
      }
    }
  } catch (const std::exception&) {
    gone = {0};
  }
  if (!gone.empty())
    return concat("no answer from ", describe(gone), ", which died, is stopped, or is cut off from the network.");
  if (busy.empty()) return "";
  return concat("timed out waiting for ", describe(busy), ", which is alive but has not reached the others. ",
                "If it is only slow, raise --timeout.");
}

std::string Watchdog::describe(const std::vector<int>& ranks) const {
  std::vector<std::string> names;
  names.reserve(ranks.size());
  for (const int rank : ranks) names.push_back(concat("rank ", rank, " on ", hosts_[rank]));
  return list_some(names);
}

}  // namespace gloam
