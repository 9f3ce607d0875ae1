#include "plan/capacity.h"

#include <numeric>

namespace gloam {
namespace {

// For the estimate's error, for uneven loads of experts, and for the pages of mapped weights.
constexpr double kSpareForActivations = 0.5;

// Evaluation between steps has micro-batches of the same size, so that may exceed a short step.
constexpr int64_t kAmpleTokens = 4096;
// For each context rank. Widening a layer's experts then takes less time than their matmuls.
constexpr int64_t kMostScoringTokens = 32768;
constexpr int64_t kMicroBatchesPerStage = 2;

bool has_room(const Layout& layout, const Estimate& estimate, const Capacity& capacity) {
  const RankMemory& memory = estimate.memory;
  const double spare = kSpareForActivations * (memory.activations + memory.temporaries - memory.scratch);
  return needed_bytes(layout, estimate) + spare <= capacity.device;
}

// Those that the layout leaves open, each keeping less than the one before.
std::vector<Recompute> kinds_of_recomputation(const ExecutionSettings& execution) {
  if (execution.recompute != Recompute::kAuto) return {execution.recompute};
  if (execution.offload.activations) return {Recompute::kLayer};
  return {Recompute::kNone, Recompute::kPartial, Recompute::kLayer};
}

// Of one data-parallel rank's step, if its samples have this length.
int64_t step_tokens(const Workload& workload, const Layout& layout, int64_t length) {
  return ceil_div(workload.samples, layout.data_ranks()) * length;
}

// Up to `most` tokens, and within a percent. Nothing, if even the longest sample does not fit.
std::optional<int64_t> longest_micro_batch(const Estimator& estimator, const Layout& layout, const Capacity& capacity,
                                           int64_t most) {
  const auto fits = [&](int64_t tokens) {
    return has_room(layout, estimator.with_full_micro_batch(layout, tokens), capacity);
  };
  int64_t fitting = std::min(estimator.workload().longest, most);
  if (!fits(fitting)) return std::nullopt;
  if (fitting == most || fits(most)) return most;
  for (int64_t too_long = most; too_long - fitting > 1 + fitting / 100;) {
    const int64_t middle = std::midpoint(fitting, too_long);
    (fits(middle) ? fitting : too_long) = middle;
  }
  return fitting;
}

Recompute first_that_fits(const Estimator& estimator, Layout layout, const Capacity& capacity) {
  const Workload& workload = estimator.workload();
  const std::vector<Recompute> kinds = kinds_of_recomputation(layout.execution);
  const std::optional<int64_t> room = layout.gpu ? layout.execution.micro_batch_tokens : std::nullopt;
  for (const Recompute recompute : kinds | std::views::take(std::ssize(kinds) - 1)) {
    layout.execution.recompute = recompute;
    // A card has no swap, so there the longest step counts, and not the usual one.
    const Estimate estimate =
        room ? estimator.with_full_micro_batch(layout, std::min(*room, step_tokens(workload, layout, workload.longest)))
             : estimator(layout);
    if (has_room(layout, estimate, capacity)) return recompute;
  }
  return kinds.back();
}

// Shorter micro-batches leave a pipeline's stages less time idle, but each of them reads the weights. Returns the cost.
double shorten_while_it_pays(const Estimator& estimator, Layout& layout, int64_t tokens) {
  layout.execution.micro_batch_tokens = tokens;
  double cost = estimator(layout).seconds;
  Layout shorter = layout;
  for (tokens /= 2; layout.mesh.pipeline > 1 && tokens > 0; tokens /= 2) {
    shorter.execution.micro_batch_tokens = tokens;
    const double shorter_cost = estimator(shorter).seconds;
    if (shorter_cost >= cost) break;
    cost = shorter_cost;
    layout = shorter;
  }
  return cost;
}

ExecutionSettings cheapest_that_fits(const Estimator& estimator, Layout layout, const Capacity& capacity) {
  const Workload& workload = estimator.workload();
  const int64_t mean_step = step_tokens(workload, layout, workload.typical);
  const int64_t most = layout.mesh.pipeline > 1
                           ? ceil_div(mean_step, kMicroBatchesPerStage * layout.mesh.pipeline)
                           : std::max(step_tokens(workload, layout, workload.longest), kAmpleTokens);
  const std::vector<Recompute> kinds = kinds_of_recomputation(layout.execution);

  // What takes the least memory stands if nothing fits. That may be a whole step, which keeps no earlier gradients.
  layout.execution.recompute = kinds.back();
  const int64_t whole = std::min(step_tokens(workload, layout, workload.longest), most);
  ExecutionSettings best = layout.execution;
  best.micro_batch_tokens = std::ranges::min({std::min(workload.longest, most), whole}, {}, [&](int64_t tokens) {
    return needed_bytes(layout, estimator.with_full_micro_batch(layout, tokens));
  });
  double least_cost = INFINITY;
  for (const Recompute recompute : kinds) {
    layout.execution.recompute = recompute;
    const std::optional<int64_t> tokens = longest_micro_batch(estimator, layout, capacity, most);
    if (!tokens) continue;
    if (const double cost = shorten_while_it_pays(estimator, layout, *tokens); cost < least_cost) {
      least_cost = cost;
      best = layout.execution;
    }
    if (*tokens >= std::min(mean_step, most)) break;  // keeping less would save no micro-batch
  }
  return best;
}

ExecutionSettings settled_as_offloaded(const Estimator& estimator, Layout layout, const Capacity& capacity) {
  layout.execution.keeps_scores = false;
  if (layout.gpu && !layout.execution.micro_batch_tokens) return cheapest_that_fits(estimator, layout, capacity);
  layout.execution.recompute = first_that_fits(estimator, layout, capacity);
  layout.execution.keeps_scores = !layout.gpu && layout.execution.recompute == Recompute::kNone;
  layout.execution.keeps_scores &= has_room(layout, estimator(layout), capacity);
  return layout.execution;
}

std::vector<Offload> kinds_of_offload(const Estimator& estimator, const ExecutionSettings& asked) {
  const bool may_park = asked.recompute == Recompute::kAuto || asked.recompute >= Recompute::kLayer;
  std::vector<Offload> kinds;
  for (unsigned bits = 1; bits < 8; ++bits) {
    const Offload offload{.base = (bits & 4U) != 0, .activations = (bits & 2U) != 0, .optimizer = (bits & 1U) != 0};
    if ((may_park || !offload.activations) && (estimator.has_frozen_base() || !offload.base)) kinds.push_back(offload);
  }
  return kinds;
}

}  // namespace

double needed_bytes(const Layout& layout, const Estimate& estimate) {
  return estimate.memory.total() - (layout.gpu ? 0 : estimate.memory.frozen);
}

std::optional<Shortage> Capacity::shortage(const Layout& layout, const Estimate& estimate) const {
  const double needed = needed_bytes(layout, estimate);
  if (needed > device) return Shortage{layout.gpu ? "a GPU" : "a rank", needed, device};
  const double on_host = estimate.host.total() - estimate.host.frozen;
  if (host && on_host > *host) return Shortage{"the host", on_host, *host};
  return std::nullopt;
}

ExecutionSettings settled_for_training(const Estimator& given, Layout layout, const Capacity& capacity) {
  const Estimator estimator = given.on_usual_hardware();
  const ExecutionSettings asked = layout.execution;
  layout.execution = settled_as_offloaded(estimator, layout, capacity);
  if (!layout.gpu || !asked.may_offload || capacity.holds(layout, estimator(layout))) return layout.execution;

  ExecutionSettings best = layout.execution;
  std::pair<bool, double> least{true, HUGE_VAL};  // whether it is short of spare room, and its time
  for (const Offload& offload : kinds_of_offload(estimator, asked)) {
    layout.execution = asked;
    layout.execution.offload = offload;
    layout.execution = settled_as_offloaded(estimator, layout, capacity);
    const Estimate estimate = estimator(layout);
    const std::pair own(!has_room(layout, estimate, capacity), estimate.seconds);
    if (capacity.holds(layout, estimate) && own < least) std::tie(best, least) = std::pair(layout.execution, own);
  }
  return best;
}

// Such a micro-batch needs no more than one that trains and keeps nothing on the card between its layers.
int64_t scoring_micro_batch_tokens(const Estimator& estimator, Layout layout, const Capacity& capacity) {
  layout.execution.recompute = Recompute::kLayer;
  layout.execution.offload.activations = true;
  const int64_t most = kMostScoringTokens * layout.mesh.context;
  return longest_micro_batch(estimator, layout, capacity, most).value_or(std::min(estimator.workload().longest, most));
}

}  // namespace gloam
