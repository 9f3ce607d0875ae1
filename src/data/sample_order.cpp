#include "data/sample_order.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <ranges>

#include "base/random.h"
#include "base/range.h"

namespace gloam {
namespace {

std::vector<int64_t> share_out(const std::vector<MixturePart>& parts) {
  double samples = 0;
  double weights = 0;
  for (const MixturePart& part : parts) {
    samples += static_cast<double>(part.samples);
    weights += part.weight;
  }
  std::vector<int64_t> quotas;
  quotas.reserve(parts.size());
  for (const MixturePart& part : parts) {
    quotas.push_back(std::max<int64_t>(1, std::llround(samples * part.weight / weights)));
  }
  return quotas;
}

void shuffle(std::vector<int64_t>& items, uint64_t seed) {
  for (size_t left = items.size(); left > 1; --left) std::swap(items[left - 1], items[derive(seed, left) % left]);
}

}  // namespace

SampleOrder::SampleOrder(const OrderSettings& settings, std::vector<MixturePart> parts)
    : settings_(settings),
      parts_(std::move(parts)),
      quotas_(share_out(parts_)),
      order_(std::reduce(quotas_.begin(), quotas_.end())),
      total_(settings.max_steps
                 ? *settings.max_steps * settings.batch_size
                 : std::max<int64_t>(1, std::llround(settings.epochs * static_cast<double>(order_.size())))) {}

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

// The parts are interleaved evenly, so that any stretch of an unshuffled epoch has the mixture too.
void SampleOrder::begin_epoch(int64_t epoch) {
  epoch_ = epoch;
  if (parts_.size() == 1) {
    std::iota(order_.begin(), order_.end(), 0);
  } else {
    std::vector<std::pair<double, int64_t>> timed;
    timed.reserve(order_.size());
    int64_t first = 0;
    for (size_t part = 0; part < parts_.size(); ++part) {
      double turn = 0.5;
      for (const int64_t sample : draws_from(part)) {
        timed.emplace_back(turn / static_cast<double>(quotas_[part]), first + sample);
        turn += 1;
      }
      first += parts_[part].samples;
    }
    std::ranges::sort(timed);
    std::ranges::copy(std::views::values(timed), order_.begin());
  }
  if (settings_.shuffle) shuffle(order_, derive(derive(settings_.seed, "sample order"), epoch));
}

// This epoch's stretch of the part's endless sequence of rounds.
std::vector<int64_t> SampleOrder::draws_from(size_t part) const {
  const int64_t samples = parts_[part].samples;
  std::vector<int64_t> round(samples);
  std::vector<int64_t> draws;
  draws.reserve(quotas_[part]);
  for (int64_t draw = epoch_ * quotas_[part]; std::ssize(draws) < quotas_[part]; ++draw) {
    if (draws.empty() || draw % samples == 0) {
      std::iota(round.begin(), round.end(), 0);
      if (settings_.shuffle) shuffle(round, derive(derive(derive(settings_.seed, "mixture"), part), draw / samples));
    }
    draws.push_back(round[draw % samples]);
  }
  return draws;
}

}  // namespace gloam
