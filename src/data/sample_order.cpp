#include "data/sample_order.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <ranges>

#include "base/random.h"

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

std::vector<int64_t> permutation(int64_t count, std::optional<uint64_t> seed) {
  std::vector<int64_t> items(count);
  std::iota(items.begin(), items.end(), 0);
  if (seed) shuffle(items, *seed);
  return items;
}

SampleOrder::SampleOrder(std::vector<MixturePart> parts, std::optional<uint64_t> seed)
    : parts_(std::move(parts)),
      seed_(seed),
      quotas_(share_out(parts_)),
      order_(std::reduce(quotas_.begin(), quotas_.end())) {}

int64_t SampleOrder::at(int64_t draw) {
  if (const int64_t epoch = draw / epoch_size(); epoch != epoch_) begin_epoch(epoch);
  return order_[draw % epoch_size()];
}

std::vector<int64_t> SampleOrder::first(int64_t draws) {
  std::vector<int64_t> samples(draws);
  for (int64_t draw = 0; draw < draws; ++draw) samples[draw] = at(draw);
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
  if (seed_) shuffle(order_, derive(derive(*seed_, "sample order"), epoch));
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
      if (seed_) shuffle(round, derive(derive(derive(*seed_, "mixture"), part), draw / samples));
    }
    draws.push_back(round[draw % samples]);
  }
  return draws;
}

}  // namespace gloam
