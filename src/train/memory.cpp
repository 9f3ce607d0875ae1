#include "train/memory.h"

#include "base/log.h"
#include "base/machine.h"
#include "device/gpu.h"
#include "train/layout_search.h"

namespace gloam {
namespace {

// What is free, and what an estimate counts that has been taken already: the program itself, and an adapter.
Capacity capacity_at_hand(const Model& model, const Estimate& estimate, int64_t ranks_on_machine) {
  double taken = estimate.memory.program;
  for (const Parameter& parameter : model.registry().parameters) {
    if (!parameter.shard.defined()) continue;
    taken += static_cast<double>(std::max(parameter.working.values.nbytes(), parameter.shard.nbytes()));
  }
  const auto host = static_cast<double>(available_memory_bytes());
  if (gpu() == nullptr) return {taken + host / static_cast<double>(ranks_on_machine), std::nullopt};
  return {taken + static_cast<double>(gpu()->module().free_bytes()), host + estimate.host.program};
}

}  // namespace

ExecutionSettings fit_to_memory(const TrainSettings& settings, const LoadedModel& declared, const Dataset& dataset,
                                World& world) {
  const Estimator estimator(declared.model(), declared.weights().list(), settings.optimizer,
                            Workload::of(dataset, settings.order.batch_size));
  Layout layout{gpu() != nullptr, world.size(), world.ranks_on_machine(), settings.job.mesh, settings.job.execution};
  world.meet();  // what the text worker and the other ranks take is then known
  const Capacity capacity = capacity_at_hand(declared.model(), estimator(layout), layout.ranks_on_machine);
  const Tensor own = index_tensor({static_cast<int64_t>(settled_recompute(estimator, layout, capacity))});
  layout.execution.recompute = static_cast<Recompute>(world.all().all_reduce(own, Reduction::kMax).item<int64_t>());

  const Estimate estimate = estimator(layout);
  if (const std::optional<Shortage> shortage = capacity.shortage(layout, estimate)) {
    log::warning("this run is likely to run out of memory: ", shortage->place, " needs about ",
                 human_bytes(shortage->needed), ", and has ", human_bytes(shortage->at_hand),
                 ". `gloam plan`, with the same options, lists the layouts that fit.");
  }
  return layout.execution;
}

bool has_room_for_activations(const TrainSettings& settings, const LoadedModel& declared, ExecutionSettings execution,
                              int64_t tokens) {
  const Model& model = declared.model();
  const Estimator estimator(model, declared.weights().list(), settings.optimizer, Workload{1, tokens, tokens});
  execution.recompute = Recompute::kAuto;
  execution.offload.base = model.mesh().settings.offload_base;
  const Layout layout{gpu() != nullptr, 1, 1, model.mesh().settings, execution};
  return settled_recompute(estimator, layout, capacity_at_hand(model, estimator(layout), 1)) == Recompute::kNone;
}

}  // namespace gloam
