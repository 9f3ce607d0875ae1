// An endless order of samples, in epochs. Each draw depends on its number alone.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

namespace gloam {

// Consecutive samples of a dataset, and their weight among the samples drawn.
struct MixturePart {
  int64_t samples;
  double weight;
};

// 0 to `count` - 1. Without a seed they stay in order.
std::vector<int64_t> permutation(int64_t count, std::optional<uint64_t> seed);

// An epoch has about as many draws as there are samples, and each part has its weight's share of them. A part is gone
// through whole before any of its samples comes again, across epochs too.
class SampleOrder {
 public:
  // Without a seed nothing is shuffled.
  SampleOrder(std::vector<MixturePart> parts, std::optional<uint64_t> seed);

  // How many samples an epoch draws from each part, and from all.
  const std::vector<int64_t>& quotas() const { return quotas_; }
  int64_t epoch_size() const { return std::ssize(order_); }

  // Counted from 0.
  int64_t at(int64_t draw);
  std::vector<int64_t> first(int64_t draws);

 private:
  void begin_epoch(int64_t epoch);
  std::vector<int64_t> draws_from(size_t part) const;

  std::vector<MixturePart> parts_;
  std::optional<uint64_t> seed_;
  std::vector<int64_t> quotas_;
  std::vector<int64_t> order_;  // of this epoch
  int64_t epoch_ = -1;
};

}  // namespace gloam
