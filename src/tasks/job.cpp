#include "tasks/job.h"

#include "base/log.h"
#include "tasks/habits.h"
#include "tasks/memory.h"
#include "run/run_folder.h"

namespace gloam {

Job::Job(const JobSettings& settings, const TuningSettings& tuning, World& world)
    : mesh_(settings.mesh, world), execution_(settings.execution) {
  open(settings, tuning, world,
       [&](const LoadedModel& declared) { execution_ = fit_to_memory(settings, declared, *dataset_, world); });
}

Job::Job(const TrainSettings& settings, World& world)
    : mesh_(settings.job.mesh, world), execution_(settings.job.execution) {
  open(settings.job, settings.tuning, world,
       [&](const LoadedModel& declared) { execution_ = fit_to_memory(settings, declared, *dataset_, world); });
}

void Job::open(const JobSettings& settings, const TuningSettings& tuning, World& world,
               const LoadedModel::Check& then) {
  TextWorker worker;
  // A saved checkpoint carries the layers that --layers leaves out.
  const bool saves_all_layers = tuning.tuner != Tuner::kNone && tuning.tuner != Tuner::kLora;
  loaded_ = std::make_unique<LoadedModel>(find_folders(settings.sources, /*with_weights=*/true, worker, world,
                                                       saves_all_layers ? std::nullopt : settings.model.layers),
                                          settings.model, tuning, mesh_, [&](const LoadedModel& declared) {
                                            read_data(settings, declared, worker, world);
                                            then(declared);
                                          });
  if (world.size() > 1) world.require_agreement(identity());
  if (tuning.tuner == Tuner::kNone) return;
  loaded_->require_one_pattern();
  world.together([&] {
    if (!world.leads()) return;
    loaded_->set_text(text_as_taught(loaded_->folders(), settings.data.text_options, dataset_->manners(), worker));
  });
}

void Job::reload(const Folders& folders, const TrainSettings& settings, World& world) {
  unload();
  loaded_ = std::make_unique<LoadedModel>(
      folders, settings.job.model, settings.tuning, mesh_,
      [&](const LoadedModel& declared) { execution_ = fit_to_memory(settings, declared, *dataset_, world); });
}

void Job::load_result(const fs::path& folder, const ModelSettings& settings) {
  Folders folders = loaded_->folders();
  if (fs::exists(folder / kAdapterConfigFile)) {
    folders.adapter = folder;
  } else {
    folders.model = folder;
  }
  unload();
  loaded_ = std::make_unique<LoadedModel>(folders, settings, TuningSettings(), mesh_);
}

void Job::read_data(const JobSettings& settings, const LoadedModel& declared, TextWorker& worker, World& world) {
  check_attention_form(declared.model(), settings.execution.attention);
  const Config& config = declared.model().config();
  log::info(settings.sources.model, ": ", declared.describe());
  world.machine_leaders_first([&] {
    dataset_ = std::make_unique<Dataset>(settings.data, declared.folders().text, config.size("vocab_size"), worker);
  });
  if (const Json& reach = config.value("max_position_embeddings"); reach.is_number() && reach < dataset_->longest()) {
    log::warning("the longest sample has ", dataset_->longest(),
                 " tokens, beyond the model's max_position_embeddings of ", reach, ".");
  }
}

std::vector<Sample> Job::samples(const std::vector<int64_t>& indices) const {
  std::vector<Sample> batch;
  batch.reserve(indices.size());
  for (const int64_t index : indices) batch.push_back(dataset_->sample(index));
  return batch;
}

const Json& Job::identity() {
  if (identity_.is_null()) {
    identity_ = {{kWeightsKey, concat(std::hex, loaded_->fingerprint(ByteSample::kStrides))},
                 {kTokensKey, concat(std::hex, dataset_->fingerprint())}};
  }
  return identity_;
}

}  // namespace gloam
