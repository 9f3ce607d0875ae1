#include "parallel/meeting.h"

#include <thread>

#include "base/clock.h"
#include "base/error.h"

namespace gloam {
namespace {

using namespace std::chrono_literals;

const std::string kLatest = "gloam/latest";

std::string latest_meeting(c10d::Store& store) { return store.compareSet(kLatest, "", "0"); }

}  // namespace

// Meetings are numbered, and have a seat for each rank. A rank that finds its own taken has come after an earlier run,
// and opens the next meeting, to which those who wait move on. Seats may be held by the dead, so when all are taken,
// every rank must still confirm.
Meeting find_meeting(c10d::Store& store, const Launch& launch, double timeout_seconds) {
  if (launch.rank_hosts_store) return {"gloam", {}};
  const Stopwatch clock;
  const std::string size = std::to_string(launch.size);
  while (true) {
    const std::string number = latest_meeting(store);
    const std::string prefix = "gloam/" + number;
    const auto in_time = [&] { return clock.seconds() < timeout_seconds; };
    const auto take_place = [&](const std::string& stage) {
      return store.add(concat(prefix, stage, "/", launch.rank), 1) == 1;
    };
    const auto all_reach = [&](const std::string& stage) {
      const auto is_full = [&] { return store.add(prefix + stage, 0) == launch.size; };
      store.add(prefix + stage, 1);
      wait_until([&] { return is_full() || latest_meeting(store) != number || !in_time(); });
      return is_full();
    };

    if (store.compareSet(prefix + "/seats", "", size) != size || !take_place("/seated")) {
      store.compareSet(kLatest, number, std::to_string(std::stoll(number) + 1));
      require(in_time(), "rank ", launch.rank, " keeps finding its place taken at ", launch.master, ":", launch.port,
              ". Give each run its own MASTER_PORT.");
      continue;
    }
    const bool seated = all_reach("/seated");
    if (seated && take_place("/confirmed") && all_reach("/confirmed")) return {prefix, {}};
    if (!in_time()) return {prefix, ranks_without(store, prefix + (seated ? "/confirmed/" : "/seated/"), launch.size)};
  }
}

std::vector<int> ranks_without(c10d::Store& store, const std::string& stem, int size) {
  std::vector<int> ranks;
  for (int rank = 0; rank < size; ++rank) {
    if (!store.check({concat(stem, rank)})) ranks.push_back(rank);
  }
  return ranks;
}

bool wait_until(const std::function<bool()>& done, double seconds) {
  const Stopwatch clock;
  for (auto pause = 200us; !done(); pause = std::min<std::chrono::microseconds>(2 * pause, 50ms)) {
    if (clock.seconds() > seconds) return false;
    std::this_thread::sleep_for(pause);
  }
  return true;
}

}  // namespace gloam
