#include "data/statistics.h"

#include <algorithm>
#include <iomanip>
#include <numeric>

#include "base/range.h"
#include "base/text.h"

namespace gloam {
namespace {

// Percentiles are by nearest rank, so each is the count of some sample.
template <typename Count>
Json summarize(int64_t samples, const Count& count_of) {
  std::vector<int32_t> counts(samples);
  for (int64_t index = 0; index < samples; ++index) counts[index] = static_cast<int32_t>(count_of(index));
  const auto percentile = [&](int64_t percent) {
    const auto place = counts.begin() + std::max<int64_t>(ceil_div(samples * percent, 100), 1) - 1;
    std::ranges::nth_element(counts, place);
    return *place;
  };
  return {{"total", std::accumulate(counts.begin(), counts.end(), int64_t{0})},
          {"min", percentile(0)},
          {"median", percentile(50)},
          {"p90", percentile(90)},
          {"p99", percentile(99)},
          {"max", percentile(100)}};
}

}  // namespace

DataStatistics::DataStatistics(const Dataset& dataset)
    : facts_{{"samples", dataset.size()},
             {"tokens", summarize(dataset.size(), [&](int64_t index) { return dataset.length(index); })},
             {"labelled_tokens", summarize(dataset.size(), [&](int64_t index) { return dataset.labelled(index); })}} {}

std::string DataStatistics::table() const {
  constexpr int kTitleWidth = 20;
  const auto cell = [](const std::string& column, const std::string& text) {
    return concat(std::setw(column == "total" ? 15 : 9), text);
  };
  std::string text = concat(std::left, std::setw(kTitleWidth), counted(facts_["samples"], "sample"));
  for (const auto& column : facts_["tokens"].items()) text += cell(column.key(), column.key());
  for (const auto& [title, key] : {std::pair("tokens", "tokens"), std::pair("tokens with loss", "labelled_tokens")}) {
    text += concat("\n", std::left, std::setw(kTitleWidth), title);
    for (const auto& column : facts_[key].items()) text += cell(column.key(), grouped_digits(column.value()));
  }
  return text;
}

}  // namespace gloam
