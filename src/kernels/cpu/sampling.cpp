// Each token draws an exponential waiting time at the rate of its probability, and the first to arrive is taken. A
// token's draw depends on the seed and its id alone, so rounding in the logits changes the choice only at a near tie.
// One draw against the cumulative probabilities would pick up the rounding of all tokens before the chosen one.
#include "kernels/cpu/sampling.h"

#include <algorithm>
#include <cmath>
#include <ranges>
#include <vector>

#include "base/random.h"
#include "kernels/cpu/scratch.h"
#include "kernels/cpu/simd.h"

namespace gloam::kernels {
namespace {

constexpr double kLeastTemperature = 1e-30;  // whose reciprocal is still a float

// The ids that top-k and top-p leave.
std::vector<int32_t> shortlist(std::span<const float> probabilities, const SamplingRule& rule) {
  const int64_t count = std::ssize(probabilities);
  const bool has_top_k = 0 < rule.top_k && rule.top_k < count;
  // All tokens below this together hold less than top-p leaves out.
  const double least = has_top_k ? 0 : (1 - rule.top_p) / static_cast<double>(2 * count);
  std::vector<int32_t> ids;
  for (int32_t id = 0; id < count; ++id) {
    if (probabilities[id] >= least) ids.push_back(id);
  }
  const auto rank = [&](int32_t id) { return std::pair(-probabilities[id], id); };
  double total = 1;
  if (has_top_k) {
    std::ranges::nth_element(ids, ids.begin() + rule.top_k, {}, rank);
    ids.resize(rule.top_k);
    total = 0;
    for (const int32_t id : ids) total += probabilities[id];
  }
  if (rule.top_p >= 1) return ids;
  std::ranges::sort(ids, {}, rank);
  size_t kept = 0;
  for (double sum = 0; kept < ids.size() && sum < rule.top_p * total;) sum += probabilities[ids[kept++]];
  ids.resize(kept);
  return ids;
}

template <typename Ids>
int64_t first_to_arrive(const Ids& ids, std::span<const float> probabilities, uint64_t seed) {
  int64_t first = 0;
  double earliest = HUGE_VAL;
  for (const int64_t id : ids) {
    const double uniform = static_cast<double>(static_cast<int64_t>(derive(seed, id) >> 11U)) * 0x1p-53;
    // The time is at least uniform / probability, which spares nearly all tokens their logarithm.
    if (probabilities[id] == 0 || uniform >= earliest * probabilities[id]) continue;
    if (const double time = -std::log1p(-uniform) / probabilities[id]; time < earliest) {
      earliest = time;
      first = id;
    }
  }
  return first;
}

}  // namespace

SampledToken sample_token(std::span<const float> logits, const SamplingRule& rule, uint64_t seed) {
  thread_local Scratch storage;
  const int64_t count = std::ssize(logits);
  const int64_t likeliest = std::ranges::max_element(logits) - logits.begin();
  const auto factor = static_cast<float>(rule.temperature == 0 ? 1 : 1 / std::max(rule.temperature, kLeastTemperature));
  const auto tempered = [factor, peak = logits[likeliest]](float logit) { return (logit - peak) * factor; };
  const std::span<float> values(storage.reserve(count), logits.size());
  std::ranges::transform(logits, values.begin(), tempered);
  const float log_sum = simd().log_sum_exp(values.data(), count, nullptr);
  if (rule.temperature == 0 || !std::isfinite(log_sum)) return {likeliest, -log_sum};

  simd().exp_shifted(values.data(), count, log_sum);
  const int64_t id = rule.top_k > 0 || rule.top_p < 1
                         ? first_to_arrive(shortlist(values, rule), values, seed)
                         : first_to_arrive(std::views::iota(int64_t{0}, count), values, seed);
  return {id, tempered(logits[id]) - log_sum};
}

}  // namespace gloam::kernels
