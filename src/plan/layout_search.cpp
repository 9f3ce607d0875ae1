#include "plan/layout_search.h"

namespace gloam {
namespace {

// The divisors of `ranks`, or just the one that was asked for.
std::vector<int64_t> sizes(int64_t ranks, bool open, int64_t asked) {
  std::vector<int64_t> found;
  for (int64_t size = 1; size <= ranks; ++size) {
    if (ranks % size == 0 && (open || size == asked)) found.push_back(size);
  }
  return found;
}

std::vector<MeshSettings> meshes(const Layout& asked, const Freedom& open) {
  std::vector<MeshSettings> found;
  MeshSettings mesh = asked.mesh;
  for (const int64_t pipeline : sizes(asked.ranks, open.pipeline, asked.mesh.pipeline)) {
    const int64_t stage = asked.ranks / pipeline;
    for (const int64_t tensor : sizes(stage, open.tensor, asked.mesh.tensor)) {
      for (const int64_t context : sizes(stage / tensor, open.context, asked.mesh.context)) {
        for (const int64_t expert : sizes(stage, open.expert, asked.mesh.expert)) {
          std::tie(mesh.pipeline, mesh.tensor, mesh.context, mesh.expert) = std::tie(pipeline, tensor, context, expert);
          found.push_back(mesh);
        }
      }
    }
  }
  return found;
}

// The ways to trade time for memory on one mesh, the plainest first.
std::vector<Layout> economies(const Layout& plain, const Freedom& open, bool has_frozen_base) {
  std::vector<Layout> layouts{plain};
  for (const Recompute recompute : {Recompute::kPartial, Recompute::kLayer, Recompute::kNested}) {
    if (open.recompute) layouts.emplace_back(plain).execution.recompute = recompute;
  }
  const auto allow = [&](bool allowed, const auto& change) {
    for (size_t index = 0, count = layouts.size(); allowed && index < count; ++index) {
      Layout changed = layouts[index];
      change(changed);
      layouts.push_back(changed);
    }
  };
  const bool offloads = open.offload && plain.gpu;
  allow(open.zero && plain.stage_ranks() > 1, [](Layout& layout) { layout.mesh.zero = 3; });
  allow(offloads, [](Layout& layout) { layout.execution.offload.optimizer = true; });
  allow(offloads, [](Layout& layout) { layout.execution.offload.activations = true; });
  allow(offloads && has_frozen_base, [](Layout& layout) { layout.execution.offload.base = true; });
  std::erase_if(layouts, [](const Layout& layout) {
    return layout.execution.offload.activations && layout.execution.recompute < Recompute::kLayer;
  });
  return layouts;
}

// Memory counts as far as it comes within an estimate's error of the capacity, and then time. Micro-batches that have
// grown to fill a card count as one sample, since they could shrink again.
std::pair<double, double> demerit(const Estimator& estimator, const Candidate& candidate, bool micro_batches_have_grown,
                                  const Capacity& capacity) {
  constexpr double kSafeShare = 0.85;
  const auto& [layout, estimate] = candidate;
  const double needed = needed_bytes(layout, micro_batches_have_grown
                                                 ? estimator.with_full_micro_batch(layout, estimator.workload().longest)
                                                 : estimate);
  return {std::max(needed, kSafeShare * capacity.device), estimate.seconds};
}

}  // namespace

SearchResult search_layouts(const Estimator& estimator, const Layout& asked, const Freedom& open,
                            const Capacity& capacity) {
  SearchResult result;
  Layout plain = asked;
  plain.execution.may_offload = false;
  if (open.recompute) plain.execution.recompute = Recompute::kNone;
  const bool micro_batches_grow = asked.gpu && !asked.execution.micro_batch_tokens;
  for (const MeshSettings& mesh : meshes(asked, open)) {
    if (!estimator.admits(mesh)) continue;
    plain.mesh = mesh;
    std::optional<Candidate> best;
    std::pair<double, double> least_demerit;
    for (Layout& layout : economies(plain, open, estimator.has_frozen_base())) {
      layout.execution = settled_for_training(estimator, layout, capacity);
      const Candidate candidate{layout, estimator(layout)};
      const Estimate& estimate = candidate.estimate;
      if (capacity.holds(layout, estimate)) {
        const std::pair<double, double> own = demerit(estimator, candidate, micro_batches_grow, capacity);
        if (!best || own < least_demerit) std::tie(best, least_demerit) = std::pair(candidate, own);
      }
      if (!result.smallest || needed_bytes(layout, estimate) < needed_bytes(layout, result.smallest->estimate)) {
        result.smallest = candidate;
      }
    }
    if (best) result.fitting.push_back(*best);
  }
  std::ranges::stable_sort(result.fitting, {}, [](const Candidate& candidate) { return candidate.estimate.seconds; });
  return result;
}

std::string layout_flags(const Layout& layout) {
  std::vector<std::string> flags;
  const auto add = [&](const char* flag, int64_t value) {
    if (value != 1) flags.push_back(concat(flag, " ", value));
  };
  if (layout.ranks == layout.ranks_on_machine) add("--nproc", layout.ranks);
  add("--tensor-parallel", layout.mesh.tensor);
  if (layout.mesh.tensor > 1 && !layout.mesh.sequence_parallel) flags.emplace_back("--no-sequence-parallel");
  add("--context-parallel", layout.mesh.context);
  add("--pipeline-parallel", layout.mesh.pipeline);
  add("--expert-parallel", layout.mesh.expert);
  add("--zero", layout.mesh.zero);
  constexpr std::array kRecomputeNames{"auto", "none", "partial", "layer", "nested"};
  flags.push_back(concat("--recompute ", kRecomputeNames.at(static_cast<size_t>(layout.execution.recompute))));
  if (const std::string names = layout.execution.offload.names(); !names.empty()) flags.push_back("--offload " + names);
  return join(flags, " ");
}

}  // namespace gloam
