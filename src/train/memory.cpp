#include "train/memory.h"

#include "base/machine.h"
#include "device/gpu.h"

namespace gloam {
namespace {

// The rest is for the temporaries of the layer at work, and for the pages of frozen weights.
constexpr double kShareForKeptActivations = 0.6;

double kept_activation_bytes(const TrainSettings& settings, const Model& model, int64_t longest_sample) {
  const Mesh& mesh = model.mesh();
  const ExecutionSettings& execution = settings.job.execution;
  const auto step_tokens = static_cast<double>(ceil_div(settings.order.batch_size, mesh.data.size()) * longest_sample);
  const auto pass_tokens = static_cast<double>(std::max(execution.pass_tokens, longest_sample));
  const double in_flight =
      execution.offload.base
          ? step_tokens
          : std::min(step_tokens, pass_tokens * static_cast<double>(mesh.pipeline.size() - mesh.pipeline.rank()));
  const Range layers = model.held_units().shifted(-1).overlap({0, model.layers()});
  int64_t width = 0;
  for (int64_t layer = layers.begin; layer < layers.end; ++layer) width += model.decoder().layers[layer].saved_width();
  return in_flight * static_cast<double>(width * at::elementSize(execution.type)) /
         static_cast<double>(mesh.context.size() * mesh.tensor.size());
}

// Gradients and the optimizer's state, which do not exist yet.
double coming_state_bytes(const TrainSettings& settings, Model& model) {
  int64_t elements = 0;
  for (const Parameter* parameter : model.trained_parameters()) {
    const int64_t moments =
        settings.optimizer.offload_state ? 0 : std::ssize(state_names(settings.optimizer, *parameter));
    elements +=
        std::max(parameter->working.values.numel(), parameter->shard.numel()) + moments * parameter->shard.numel();
  }
  return static_cast<double>(elements * sizeof(float));
}

}  // namespace

ExecutionSettings settle_recompute(const TrainSettings& settings, Model& model, int64_t longest_sample,
                                   const World& world) {
  ExecutionSettings execution = settings.job.execution;
  if (execution.recompute != Recompute::kAuto) return execution;
  const int64_t available =
      gpu() != nullptr ? gpu()->module().free_bytes() : available_memory_bytes() / world.ranks_on_machine();
  const double room = static_cast<double>(available) - coming_state_bytes(settings, model);
  const bool tight = execution.offload.activations ||
                     kept_activation_bytes(settings, model, longest_sample) > kShareForKeptActivations * room;
  const bool tight_anywhere = world.all().all_reduce(index_tensor({tight ? 1 : 0}), Reduction::kMax).item<bool>();
  execution.recompute = tight_anywhere ? Recompute::kLayer : Recompute::kNone;
  return execution;
}

}  // namespace gloam
