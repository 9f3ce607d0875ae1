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

class SampleOrder {
 public:
  SampleOrder(const OrderSettings& settings, int64_t dataset_size);

  int64_t steps() const;

  // The samples of a step, counted from 1. A batch may span two epochs, and the run's last may be short.
  std::vector<int64_t> batch(int64_t step);

 private:
  void begin_epoch(int64_t epoch);

  OrderSettings settings_;
  int64_t total_;  // samples in the whole run
  int64_t epoch_ = -1;
  std::vector<int64_t> order_;
};

}  // namespace gloam
