// The step, which is the same code on every layout. It cuts the graph at every unit and runs the items of a schedule.
// Recomputation, the pipeline, sharded weights and gradient buckets all hang on those items, and none on autograd
// hooks.
#pragma once

#include "device/parking.h"
#include "engine/micro_batches.h"
#include "engine/replicas.h"
#include "tasks/settings.h"
#include "engine/batch_metrics.h"
#include "engine/weight_stream.h"

namespace gloam {

// Hands a layer its top-k choices before its forward pass, and sees them afterwards.
class ChoiceObserver {
 public:
  ChoiceObserver() = default;
  ChoiceObserver(const ChoiceObserver&) = delete;
  ChoiceObserver& operator=(const ChoiceObserver&) = delete;
  virtual ~ChoiceObserver() = default;

  virtual Choices before(int64_t layer, const PackedPass& packed) = 0;
  virtual void after(int64_t layer, const PackedPass& packed, const Choices& choices) = 0;
};

// "in float32 on 2 ranks (data 2, zero 1) [1 thread, avx2]"
std::string describe_execution(const ExecutionSettings& settings, const Mesh& mesh);

class Stepper {
 public:
  // `settings.recompute` is not kAuto: see tasks/memory.h.
  Stepper(Model& model, const ExecutionSettings& settings);

  // Leaves the objective's gradient with each trained parameter. The result is the same on every rank.
  Tally differentiate(const Batch& batch, const Objective& objective, ChoiceObserver* observer = nullptr);

  // [batch tokens], float32, on every rank's host: the log-probability of what each token predicts, or 0 if it predicts
  // nothing.
  Tensor score(const Batch& batch, Predict predict);

  // To be called when the parameters' shards have changed.
  void share_updates() { replicas_.share_updates(); }

 private:
  class Run;

  Model* model_;
  ExecutionSettings settings_;
  Replicas replicas_;
  WeightStream weight_stream_;
  std::unique_ptr<Parking> parking_;  // under --offload activations
};

}  // namespace gloam
