// What `train`, `eval` and `verify` all begin with: ranks on a mesh, a loaded model and a dataset, on which they agree.
#pragma once

#include "weights/loaded_model.h"

namespace gloam {

class Job {
 public:
  // Both settle what the settings leave to the memory: see tasks/memory.h.
  Job(const JobSettings& settings, const TuningSettings& tuning, World& world);
  Job(const TrainSettings& settings, World& world);

  const ExecutionSettings& execution() const { return execution_; }

  LoadedModel& loaded() { return *loaded_; }
  Model& model() { return loaded_->model(); }
  const Dataset& dataset() const { return *dataset_; }
  std::vector<Sample> samples(const std::vector<int64_t>& indices) const;

  // Fingerprints of the model and the data.
  const Json& identity();

  // Frees the model's memory. Only the data remains.
  void unload() { loaded_.reset(); }
  // Loads the model as it was at first, for settings that differ in their execution.
  void reload(const Folders& folders, const TrainSettings& settings, World& world);
  // Loads what `save` has written there instead, with nothing to train.
  void load_result(const fs::path& folder, const ModelSettings& settings);

 private:
  // The data is read once the model has been checked, and before it is loaded. `then` runs in between.
  void open(const JobSettings& settings, const TuningSettings& tuning, World& world, const LoadedModel::Check& then);
  void read_data(const JobSettings& settings, const LoadedModel& declared, TextWorker& worker, World& world);

  Mesh mesh_;
  ExecutionSettings execution_;
  std::unique_ptr<LoadedModel> loaded_;
  std::unique_ptr<Dataset> dataset_;
  Json identity_;
};

}  // namespace gloam
