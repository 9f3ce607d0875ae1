#include "run/stopping.h"

#include <cstring>

#include "base/stop_signals.h"

namespace gloam {
namespace {

constexpr double kLeastWorkPerSave = 20;  // in time, so that saving by the clock takes no more than 5% of a run

}  // namespace

void Stopping::begin() {
  catch_stop_signals();
  survive_broken_pipes();
  since_step_ = since_save_ = Stopwatch();
}

Stopping::Verdict Stopping::agree(const World& world) {
  longest_step_ = std::max(longest_step_, std::exchange(since_step_, Stopwatch()).seconds());
  const bool out_of_time = time_limit_ && since_start_.seconds() + longest_step_ + longest_save_ > *time_limit_;
  const bool overdue =
      save_interval_ > 0 && since_save_.seconds() > std::max(save_interval_, kLeastWorkPerSave * longest_save_);
  const std::vector<int64_t> causes = to_vector(world.all().all_reduce(
      index_tensor({take_stop_signal(), out_of_time ? 1 : 0, overdue ? 1 : 0}), Reduction::kMax));
  if (causes[0] != 0) return {concat("on SIG", sigabbrev_np(static_cast<int>(causes[0]))), true};
  if (causes[1] != 0) return {"at --time-limit", true};
  return {std::nullopt, causes[2] != 0};
}

void Stopping::record_save(double seconds) {
  longest_save_ = std::max(longest_save_, seconds);
  since_save_ = Stopwatch();
}

}  // namespace gloam
