#include "train/stopping.h"

#include <cstring>

#include "base/stop_signals.h"

namespace gloam {

void Stopping::begin() {
  catch_stop_signals();
  survive_broken_pipes();
  since_step_ = Stopwatch();
}

std::optional<std::string> Stopping::agree(const World& world) {
  longest_step_ = std::max(longest_step_, std::exchange(since_step_, Stopwatch()).seconds());
  const bool out_of_time = time_limit_ && since_start_.seconds() + longest_step_ + longest_save_ > *time_limit_;
  const Tensor causes =
      world.all().all_reduce(index_tensor({take_stop_signal(), out_of_time ? 1 : 0}), Reduction::kMax);
  if (const auto number = causes[0].item<int>(); number != 0) return concat("on SIG", sigabbrev_np(number));
  if (causes[1].item<bool>()) return "at --time-limit";
  return std::nullopt;
}

}  // namespace gloam
