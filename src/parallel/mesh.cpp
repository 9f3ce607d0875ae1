#include "parallel/mesh.h"

#include "device/gpu.h"

namespace gloam {
namespace {

// A channel between GPUs connects at its first message, and until all of the group's ranks have come it holds up their
// hosts. Within a step, the later stages would never come: they wait for what the earlier ones have yet to compute.
void connect_stages(const Group& pipeline) {
  const Tensor message = at::zeros({1}, compute_device());
  const Range stages{0, pipeline.size()};
  for (const int64_t step : {1, -1}) {
    if (stages.contains(pipeline.rank() - step)) pipeline.receive(message, pipeline.rank() - step, 0);
    if (stages.contains(pipeline.rank() + step)) pipeline.start_send(message, pipeline.rank() + step, 0).wait();
  }
}

// NCCL takes its buffers when a kind of exchange first runs, and could not have them once LibTorch has filled the card.
void reserve_buffers(const Group& group) {
  const Tensor rows = at::zeros({group.size()}, compute_device());
  const Counts ones(group.size(), 1);
  group.all_reduce(rows);
  group.all_gather(rows_of(rows, {0, 1}), ones);
  group.all_to_all(rows, ones, ones);
}

}  // namespace

void MeshSettings::check(int64_t ranks) const {
  const double needed = static_cast<double>(tensor) * static_cast<double>(context) * static_cast<double>(pipeline);
  require<UsageError>(needed <= static_cast<double>(ranks) && ranks % (tensor * context * pipeline) == 0,
                      "--tensor-parallel ", tensor, " × --context-parallel ", context, " × --pipeline-parallel ",
                      pipeline, " = ", needed, " does not divide the run's ", counted(ranks, "rank"),
                      ". Change one of them, or --nproc.");
  require<UsageError>(ranks / pipeline % expert == 0, "--expert-parallel ", expert, " does not divide the ",
                      counted(ranks / pipeline, "rank"), " of a pipeline stage. Change it, or --nproc.");
}

Mesh::Mesh(const MeshSettings& chosen, World& world) : settings(chosen), all(world.all()) {
  settings.check(world.size());
  const int64_t stage_size = world.size() / settings.pipeline;
  const int64_t replica_size = settings.tensor * settings.context;

  // The ranks for which `key` gives what it gives for this one.
  const auto alike = [&](const auto& key) {
    std::vector<int64_t> members;
    for (int64_t rank = 0; rank < world.size(); ++rank) {
      if (key(rank) == key(world.rank())) members.push_back(rank);
    }
    return world.group_of(members);
  };
  // The ranks a multiple of `step` apart, within the same block of `block`.
  const auto strided = [&](int64_t step, int64_t block) {
    return alike([=](int64_t rank) { return std::pair(rank % step, rank / block); });
  };
  tensor = strided(1, settings.tensor);
  context = strided(settings.tensor, replica_size);
  data = strided(replica_size, stage_size);
  pipeline = strided(stage_size, world.size());
  expert = strided(1, settings.expert);
  stage = strided(1, stage_size);
  slice_replicas = strided(settings.tensor, stage_size);
  expert_replicas = strided(settings.expert, stage_size);
  tied_replicas = alike([&](int64_t rank) {
    const int64_t own_stage = rank / stage_size;
    return std::pair(rank % settings.tensor, own_stage == settings.pipeline - 1 ? 0 : own_stage);
  });
  if (gpu() == nullptr) return;
  if (!pipeline.alone()) connect_stages(pipeline);
  for (const Group* group : {&tensor, &context, &expert, &stage, &slice_replicas, &expert_replicas}) {
    reserve_buffers(*group);
  }
}

std::string Mesh::describe() const {
  std::vector<std::string> axes;
  const auto add = [&](const char* name, const Group& group, const std::string& detail = "") {
    if (!group.alone()) axes.push_back(concat(name, " ", group.size(), detail));
  };
  add("data", data);
  add("pipeline", pipeline);
  add("context", context);
  add("tensor", tensor, settings.sequence_parallel ? " with sequence parallel" : "");
  add("expert", expert);
  return counted(all.size(), "rank") + (axes.empty() ? "" : concat(" (", join(axes), ", zero ", settings.zero, ")"));
}

}  // namespace gloam
