#include "train/memory.h"

#include "base/log.h"
#include "base/machine.h"
#include "device/gpu.h"
#include "train/capacity.h"
#include "train/pass_size.h"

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

// The whole memory of the run's smallest card. Ranks that share one have equal parts of it.
Capacity capacity_of_cards(const World& world) {
  const GpuModule::Facts& card = gpu()->facts();
  const int64_t sharers = std::ranges::count(world.all().all_gather(card.uuid), card.uuid);
  const Tensor own = index_tensor({-card.memory_bytes / sharers});
  return {-world.all().all_reduce(own, Reduction::kMax).item<double>(), std::nullopt};
}

}  // namespace

Layout layout_of(const MeshSettings& mesh, const ExecutionSettings& execution, const World& world) {
  return {gpu() != nullptr, world.size(), world.ranks_on_machine(), mesh, execution};
}

ExecutionSettings fit_to_memory(const TrainSettings& settings, const LoadedModel& declared, const Dataset& dataset,
                                World& world) {
  const Estimator estimator(declared.model(), declared.weights().list(), settings.optimizer,
                            Workload::of(dataset, settings.order.batch_size));
  Layout layout = layout_of(settings.job.mesh, settings.job.execution, world);
  keep_recorded_passes(layout, settings.earlier_passes);
  world.meet();  // what the text worker and the other ranks take is then known
  const Capacity at_hand = capacity_at_hand(declared.model(), estimator(layout), layout.ranks_on_machine);
  layout.execution = settled_for_training(estimator, layout, layout.gpu ? capacity_of_cards(world) : at_hand);
  const Tensor own = index_tensor({static_cast<int64_t>(layout.execution.recompute)});
  layout.execution.recompute = static_cast<Recompute>(world.all().all_reduce(own, Reduction::kMax).item<int64_t>());

  if (const std::optional<Shortage> shortage = at_hand.shortage(layout, estimator(layout))) {
    log::warning("this run is likely to run out of memory: ", shortage->place, " needs about ",
                 human_bytes(shortage->needed), ", and has ", human_bytes(shortage->at_hand),
                 ". Lower --micro-batch-tokens, or see `gloam plan`, which with the same options lists the layouts "
                 "that fit.");
  }
  return layout.execution;
}

ExecutionSettings fit_to_memory(const JobSettings& settings, const LoadedModel& declared, const Dataset& dataset,
                                World& world) {
  Layout layout = layout_of(settings.mesh, settings.execution, world);
  if (!layout.gpu || layout.execution.pass_tokens) return layout.execution;
  const Estimator estimator(declared.model(), declared.weights().list(), {}, Workload::of(dataset, 1));
  const int64_t tokens = scoring_pass_tokens(estimator, layout, capacity_of_cards(world));
  log::info("Scoring in ", dtype_name(layout.execution.type), ", in micro-batches of up to ", counted(tokens, "token"),
            ".");
  layout.execution.pass_tokens = tokens;
  return layout.execution;
}

bool has_room_for_activations(const TrainSettings& settings, const LoadedModel& declared, ExecutionSettings execution,
                              int64_t tokens) {
  const Model& model = declared.model();
  const Estimator estimator(model, declared.weights().list(), settings.optimizer, Workload{1, tokens, tokens});
  execution.recompute = Recompute::kAuto;
  execution.offload.base = model.mesh().settings.offload_base;
  const Layout layout{gpu() != nullptr, 1, 1, model.mesh().settings, execution};
  const Capacity at_hand = capacity_at_hand(model, estimator(layout), 1);
  return settled_for_training(estimator, layout, at_hand).recompute == Recompute::kNone;
}

}  // namespace gloam
