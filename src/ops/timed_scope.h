#pragma once

#include <memory>
#include <string_view>

namespace at {
struct RecordFunction;
}

namespace gloam::ops {

// Names the work that is done while it lives, for --profile. It costs next to nothing when no profile is being taken.
class TimedScope {
 public:
  explicit TimedScope(std::string_view name);
  TimedScope(const TimedScope&) = delete;
  TimedScope& operator=(const TimedScope&) = delete;
  ~TimedScope();

 private:
  std::unique_ptr<at::RecordFunction> record_;
};

}  // namespace gloam::ops
