// What `train`, `eval`, `verify` and `index-search` begin with: an engine and a dataset, on which the ranks agree.
#pragma once

#include "tasks/settings.h"

namespace gloam {

class Job {
 public:
  // Both settle what the settings leave to the memory: see tasks/memory.h.
  Job(const JobSettings& settings, World& world);
  Job(const TrainSettings& settings, World& world);

  Engine& engine() { return *engine_; }
  const Dataset& dataset() const { return *dataset_; }
  Batch batch(const std::vector<int64_t>& examples) const { return Batch(dataset_->samples_of(examples)); }

  // Fingerprints of the model and the data.
  const Json& identity();

  // Returns these manners of earlier phases with the dataset's, all of which the saved text files then have.
  Json add_manners(Json earlier);

  // Frees the engine's memory. Only the data remains.
  void unload() { engine_.reset(); }
  // Loads the model as it was at first, for settings that differ in their execution.
  void reload(const Folders& folders, const TrainSettings& settings);
  // Loads what `save` has written there instead, with nothing to train.
  void load_result(const fs::path& folder, const ModelSettings& settings);

 private:
  // The data is read once the model has been checked, and before it is loaded.
  void open(const JobSettings& job, const EngineSettings& settings, const Engine::Settle& settle);
  void teach_text(const Json& manners, TextWorker& worker);
  void read_data(const JobSettings& settings, const LoadedModel& declared, TextWorker& worker);

  World& world_;
  std::unique_ptr<Engine> engine_;
  std::unique_ptr<Dataset> dataset_;
  Json identity_;
};

}  // namespace gloam
