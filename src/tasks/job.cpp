#include "tasks/job.h"

#include "base/log.h"
#include "run/run_folder.h"
#include "tasks/habits.h"
#include "tasks/memory.h"

namespace gloam {

Job::Job(const JobSettings& settings, World& world) : world_(world) {
  open(settings, settings.engine(),
       [&](const LoadedModel& declared) { return fit_to_memory(settings, declared, *dataset_, world); });
}

Job::Job(const TrainSettings& settings, World& world) : world_(world) {
  open(settings.job, settings.engine(),
       [&](const LoadedModel& declared) { return fit_to_memory(settings, declared, *dataset_, world); });
}

void Job::open(const JobSettings& job, const EngineSettings& settings, const Engine::Settle& settle) {
  // The world keeps these connections for the engine. A layout or a network that cannot work fails before any download.
  const Mesh connected(settings.mesh, world_);
  TextWorker worker;
  const Tuner tuner = settings.tuning.tuner;
  // A saved checkpoint carries the layers that --layers leaves out.
  const bool saves_all_layers = tuner != Tuner::kNone && tuner != Tuner::kLora;
  const Folders folders = find_folders(job.sources, /*with_weights=*/true, worker, world_,
                                       saves_all_layers ? std::nullopt : job.model.layers);
  engine_ = std::make_unique<Engine>(folders, settings, world_, [&](const LoadedModel& declared) {
    read_data(job, declared, worker);
    return settle(declared);
  });
  if (world_.size() > 1) world_.require_agreement(identity());
  if (tuner != Tuner::kNone) teach_text(dataset_->manners(), worker);
}

void Job::teach_text(const Json& manners, TextWorker& worker) {
  LoadedModel& loaded = engine_->loaded();
  world_.together([&] {
    if (world_.leads()) {
      loaded.set_text(text_as_taught(loaded.folders(), dataset_->settings().text_options, manners, worker));
    }
  });
}

Json Job::add_manners(Json earlier) {
  const Json own = dataset_->manners();
  const auto is_own = [&](const Json& manner) {
    return std::ranges::count(own.get_ref<const Json::array_t&>(), manner) > 0;
  };
  std::erase_if(earlier.get_ref<Json::array_t&>(), is_own);
  const bool has_others = !earlier.empty();
  earlier.insert(earlier.end(), own.begin(), own.end());
  TextWorker worker;
  if (has_others) teach_text(earlier, worker);
  return earlier;
}

void Job::reload(const Folders& folders, const TrainSettings& settings) {
  unload();
  engine_ = std::make_unique<Engine>(folders, settings.engine(), world_, [&](const LoadedModel& declared) {
    return fit_to_memory(settings, declared, *dataset_, world_);
  });
}

void Job::load_result(const fs::path& folder, const ModelSettings& settings) {
  Folders folders = engine_->loaded().folders();
  if (fs::exists(folder / kAdapterConfigFile)) {
    folders.adapter = folder;
  } else {
    folders.model = folder;
  }
  EngineSettings scoring{settings, engine_->model().mesh().settings, engine_->execution()};
  scoring.tuning.losses = engine_->loss_terms().measured();
  unload();
  engine_ = std::make_unique<Engine>(folders, scoring, world_);
}

void Job::read_data(const JobSettings& settings, const LoadedModel& declared, TextWorker& worker) {
  const Config& config = declared.model().config();
  log::info(settings.sources.model, ": ", declared.describe());
  DataSettings data = settings.data;
  data.rope = declared.settings().rope;
  world_.machine_leaders_first(
      [&] { dataset_ = std::make_unique<Dataset>(data, declared.folders().text, config.size("vocab_size"), worker); });
  if (const Json& reach = config.value("max_position_embeddings"); reach.is_number() && reach < dataset_->longest()) {
    log::warning("the longest sample has ", dataset_->longest(),
                 " tokens, beyond the model's max_position_embeddings of ", reach, ".");
  }
}

const Json& Job::identity() {
  if (identity_.is_null()) {
    identity_ = {{kWeightsKey, concat(std::hex, engine_->loaded().fingerprint(ByteSample::kStrides))},
                 {kTokensKey, concat(std::hex, dataset_->fingerprint())}};
  }
  return identity_;
}

}  // namespace gloam
