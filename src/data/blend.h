// An order of samples that can begin anywhere: each source gives what it has given least often, and the sources take
// turns so that each keeps its share. The next draw depends on the counts and the credits alone.
#pragma once

#include "data/dataset.h"

namespace gloam {

class Blend {
 public:
  // Without a seed nothing is shuffled. A source's credit is by how much it has had less than its share.
  Blend(const Dataset& dataset, std::optional<uint64_t> seed, std::vector<double> credits);

  // The example that comes next. `shares` sum to 1, and `counts` says how often each example has been drawn.
  int64_t peek(std::span<const double> shares, std::span<const int32_t> counts);
  // Draws it. Its `cost` is in the unit of the shares.
  void take(int64_t example, std::span<const double> shares, double cost);

  const std::vector<double>& credits() const { return credits_; }

 private:
  void begin_round(size_t source, std::span<const int32_t> counts);

  const Dataset* dataset_;
  std::optional<uint64_t> seed_;
  std::vector<double> credits_;
  std::vector<std::vector<int64_t>> waiting_;  // the rest of each source's round, last first
};

}  // namespace gloam
