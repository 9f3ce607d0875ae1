// How a long run looks after itself. None of these changes what it trains.
#include "cli/settings/long_runs.h"

namespace gloam::cli {
namespace {

using enum Kind;

constexpr double kUsualSaveInterval = 15 * 60;

// clang-format off
constexpr auto kLongRuns = std::to_array<Option>({
    {"eval-dataset", kRepeated, "[NAME=]SOURCE", "", kTraining | kPrepare, "a set to evaluate on during the run; repeat it to add more"},
    {"eval-steps", kInteger, "N", "0", kTraining, "evaluate every N steps, and not only before the first and after the last"},
    {"save-interval", kDuration, "TIME", "", kTraining, "save a checkpoint so often, and keep only the newest of those; slow saves come less often (default: 15m, unless --save-steps is given)"},
    {"save-last", kFlag, "", "false", kTraining, "save a checkpoint of the last step too, for --continue-from"},
    {"on-checkpoint", kText, "COMMAND", "", kTraining, "a shell command to run after each save, with the folder in $GLOAM_CHECKPOINT and the step in $GLOAM_STEP; the run waits for it"},
    {"keep-checkpoints", kInteger, "N", "0", kTraining, "remove all but the newest N checkpoints and the best; 0 keeps all"},
    {"keep-best", kFlag, "", "false", kTraining, "save a checkpoint whenever the first set's loss is the lowest yet, or its reward the highest, and link best to it"},
    {"time-limit", kDuration, "TIME", "", kTraining, "save and stop before this much time has passed, such as 90m, 23h or 23:30:00"},
    {"tensorboard", kFlag, "", "true", kTraining, "write event files to tensorboard/"},
    {"report-to", kList, "wandb,swanlab,mlflow", "", kTraining, "send the metrics to these trackers too, through their own clients; one that fails never stops the run"},
    {"data-processes", kInteger, "N", "", kReadingData, "tokenize with so many processes (default: one a core, up to 16)", 1, 1024},
});
// clang-format on

// Defaults that depend on other options are spelled out, and what belongs to one start of the run is left out.
std::string resolved_recipe(const Options& options, const TrainSettings& settings, const OutputSettings& output) {
  Json instead = output.defining_options;
  for (const char* flag : {"--resume", "--overwrite", "--json"}) instead[flag] = nullptr;
  if (settings.tuning.tuner != Tuner::kLora) {
    for (const char* flag : {"--lora-rank", "--lora-alpha", "--target-modules"}) instead[flag] = nullptr;
  }
  return options.as_recipe(instead);
}

// The other trainers' "tensorboard" and "none" ask for nothing more than a run does anyway.
std::vector<std::string> trackers_of(const Options& options) {
  const std::vector<std::string> known = split(find_option("report-to", kTrain)->placeholder, ',');
  std::vector<std::string> trackers;
  for (const std::string& name : options.find<std::vector<std::string>>("report-to").value_or(trackers)) {
    if (name == "none" || name == "tensorboard" || std::ranges::count(trackers, name) > 0) continue;
    require<UsageError>(std::ranges::count(known, name) > 0, "--report-to takes ", join(known), ", and not ", name, ".",
                        suggestion(name, known));
    trackers.push_back(name);
  }
  return trackers;
}

}  // namespace

constinit const Section kLongRunsSection{"Long runs", false, kLongRuns};

LongRunSettings long_run_settings(const Options& options, const TrainSettings& settings, const OutputSettings& output) {
  const LongRunSettings long_run{
      .eval_steps = options.get<int64_t>("eval-steps"),
      .keep_checkpoints = options.get<int64_t>("keep-checkpoints"),
      .keep_best = options.get<bool>("keep-best"),
      .save_interval = options.find<double>("save-interval").value_or(output.save_steps > 0 ? 0 : kUsualSaveInterval),
      .time_limit = options.find<double>("time-limit"),
      .tensorboard = options.get<bool>("tensorboard"),
      .trackers = trackers_of(options),
      .save_rollouts = options.get<bool>("save-rollouts") && settings.job.data.example == Example::kPrompt,
      .save_last = options.get<bool>("save-last"),
      .on_checkpoint = options.find<std::string>("on-checkpoint"),
      .recipe = resolved_recipe(options, settings, output)};
  const DataSettings& data = settings.job.data;
  const bool evaluates = data.held_out_share > 0 || !data.eval_sets.empty();
  require<UsageError>(evaluates || (long_run.eval_steps == 0 && !long_run.keep_best),
                      long_run.keep_best ? "--keep-best" : "--eval-steps",
                      " needs something to evaluate on. Add --eval-dataset or --eval-share.");
  return long_run;
}

}  // namespace gloam::cli
