#include "data/blend.h"

#include <ranges>

#include "base/random.h"

namespace gloam {

Blend::Blend(const Dataset& dataset, std::optional<uint64_t> seed, std::vector<double> credits)
    : dataset_(&dataset), seed_(seed), credits_(std::move(credits)), waiting_(dataset.sources().size()) {
  credits_.resize(waiting_.size());
}

void Blend::begin_round(size_t source, std::span<const int32_t> counts) {
  const Dataset::Source& own = dataset_->sources()[source];
  const int32_t round = std::ranges::min(counts.subspan(own.examples.begin, own.examples.size()));
  const auto seed = seed_ ? std::optional(derive(derive(*seed_, source), round)) : std::nullopt;
  const std::vector<int64_t> order = permutation(own.examples.size(), seed);
  for (const int64_t index : std::views::reverse(order)) {
    if (counts[own.examples.begin + index] == round) waiting_[source].push_back(own.examples.begin + index);
  }
}

int64_t Blend::peek(std::span<const double> shares, std::span<const int32_t> counts) {
  size_t neediest = std::ranges::max_element(shares) - shares.begin();
  for (size_t source = 0; source < shares.size(); ++source) {
    if (shares[source] > 0 && credits_[source] > credits_[neediest]) neediest = source;
  }
  if (waiting_[neediest].empty()) begin_round(neediest, counts);
  return waiting_[neediest].back();
}

void Blend::take(int64_t example, std::span<const double> shares, double cost) {
  const size_t taken = dataset_->source_of(example);
  waiting_[taken].pop_back();
  for (size_t source = 0; source < shares.size(); ++source) credits_[source] += shares[source] * cost;
  credits_[taken] -= cost;
}

}  // namespace gloam
