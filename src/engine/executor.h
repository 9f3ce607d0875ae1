// The one loop that runs a model's layers, for every command and on every layout. It cuts the graph at every unit and
// runs the items of a schedule. Recomputation, the pipeline, sharded and offloaded weights, and gradient buckets all
// hang on those items, and none on autograd hooks.
#pragma once

#include "device/parking.h"
#include "engine/batch_metrics.h"
#include "engine/replicas.h"
#include "engine/weight_stream.h"
#include "ops/gpu/operands.h"
#include "weights/loaded_model.h"

namespace gloam {

// Hands a layer its top-k choices before its forward pass, and sees them afterwards. `layer` is as for Model::layer.
class ChoiceObserver {
 public:
  ChoiceObserver() = default;
  ChoiceObserver(const ChoiceObserver&) = delete;
  ChoiceObserver& operator=(const ChoiceObserver&) = delete;
  virtual ~ChoiceObserver() = default;

  virtual Choices before(int64_t layer, const LabelledMicroBatch& packed) = 0;
  virtual void after(int64_t layer, const LabelledMicroBatch& packed, const Choices& choices) = 0;
};

// What one rank is to run. All ranks have as many micro-batches, though some may be empty.
struct Work {
  int64_t micro_batches;
  std::function<LabelledMicroBatch(int64_t index)> pack;

  // The last stage gives it the head's features. It returns their summed loss, if there is a backward pass. Without it,
  // the head does not run.
  std::function<Tensor(const LabelledMicroBatch& packed, const Tensor& features, int64_t variant)> head;
  ChoiceObserver* observer = nullptr;

  BatchMetrics* metrics = nullptr;

  // For a backward pass, which needs those and adds to the parameters' gradients.
  bool backward = false;
  double loss_scale = 1;
  bool last_before_update = false;
  bool one_at_a_time = false;

  // For a forward pass alone.
  std::span<const std::string> index_patterns{};  // one for each variant: see engine/schedule.h
  bool starting_values = false;
  bool by_unit = false;     // all micro-batches share one fetch of a unit's weights
  bool few_tokens = false;  // see WeightStream::set_read_ahead
};

class Executor {
 public:
  // It follows changes to the type in `settings`, whose `recompute` is not kAuto.
  Executor(LoadedModel& loaded, const ExecutionSettings& settings);

  // After an exception inside a run, gradients are partial and other ranks may be waiting. Both then refuse.
  void run(const Work& work);
  Replicas& replicas();

 private:
  class Run;

  void require_uninterrupted() const;

  LoadedModel& loaded_;
  const ExecutionSettings& settings_;
  int64_t first_differentiated_unit_;
  Replicas replicas_;
  WeightStream weight_stream_;
  std::unique_ptr<Parking> parking_;  // under --offload activations
  ops::FactorCache factors_;
  bool interrupted_ = false;
};

}  // namespace gloam
