// Which samples each step sees. That depends on the step's number alone, so a resumed run needs no saved position.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

namespace gloam {

struct OrderSettings {
  int64_t batch_size;
  std::optional<int64_t> max_steps;  // wins over `epochs`
  double epochs;
  bool shuffle;
  uint64_t seed;
};

// Consecutive samples of a dataset, and their weight among the samples drawn.
struct MixturePart {
  int64_t samples;
  double weight;
};

// An epoch has about as many draws as there are samples, and each part has its weight's share of them. A part is gone
// through whole before any of its samples comes again, across epochs too.
class SampleOrder {
 public:
  SampleOrder(const OrderSettings& settings, std::vector<MixturePart> parts);
  SampleOrder(const OrderSettings& settings, int64_t samples) : SampleOrder(settings, {{samples, 1}}) {}

  // How many samples an epoch draws from each part.
  const std::vector<int64_t>& quotas() const { return quotas_; }

  int64_t steps() const;

  // The samples of a step, counted from 1. A batch may span two epochs, and the run's last may be short.
  std::vector<int64_t> batch(int64_t step);

 private:
  void begin_epoch(int64_t epoch);
  std::vector<int64_t> draws_from(size_t part) const;

  OrderSettings settings_;
  std::vector<MixturePart> parts_;
  std::vector<int64_t> quotas_;
  std::vector<int64_t> order_;  // of this epoch
  int64_t total_;               // samples in the whole run
  int64_t epoch_ = -1;
};

}  // namespace gloam
