// Random choices for property tests. They depend on the seed alone, so a failure's seed repeats it anywhere.
#pragma once

#include "base/random.h"

namespace gloam::test {

class Draws {
 public:
  explicit Draws(uint64_t seed) : state_(derive(seed, "draws")) {}

  int64_t between(int64_t least, int64_t most) {
    state_ = scramble(state_);
    return least + static_cast<int64_t>(state_ % static_cast<uint64_t>(most - least + 1));
  }

  template <typename Items>
  auto one_of(const Items& items) {
    return items[between(0, std::ssize(items) - 1)];
  }

 private:
  uint64_t state_;
};

}  // namespace gloam::test
