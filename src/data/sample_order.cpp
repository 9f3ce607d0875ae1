#include "data/sample_order.h"

#include <cmath>
#include <numeric>

#include "base/random.h"
#include "base/range.h"

namespace gloam {

SampleOrder::SampleOrder(const OrderSettings& settings, int64_t dataset_size)
    : settings_(settings),
      total_(settings.max_steps
                 ? *settings.max_steps * settings.batch_size
                 : std::max<int64_t>(1, std::llround(settings.epochs * static_cast<double>(dataset_size)))),
      order_(dataset_size) {}

int64_t SampleOrder::steps() const { return ceil_div(total_, settings_.batch_size); }

std::vector<int64_t> SampleOrder::batch(int64_t step) {
  const Range draws = Range{step - 1, step}.scaled(settings_.batch_size).overlap({0, total_});
  std::vector<int64_t> samples;
  for (int64_t draw = draws.begin; draw < draws.end; ++draw) {
    if (const int64_t epoch = draw / std::ssize(order_); epoch != epoch_) begin_epoch(epoch);
    samples.push_back(order_[draw % std::ssize(order_)]);
  }
  return samples;
}

void SampleOrder::begin_epoch(int64_t epoch) {
  epoch_ = epoch;
  std::iota(order_.begin(), order_.end(), 0);
  if (!settings_.shuffle) return;
  const uint64_t seed = derive(derive(settings_.seed, "sample order"), epoch);
  for (size_t left = order_.size(); left > 1; --left) std::swap(order_[left - 1], order_[derive(seed, left) % left]);
}

}  // namespace gloam
