#include "cli/caller.h"
#include "cli/commands.h"
#include "cli/continued_options.h"
#include "cli/resumed_options.h"
#include "cli/settings/long_runs.h"
#include "tasks/trainer.h"

namespace gloam::cli {
namespace {

std::string describe(const TrainResult& result, Tuner tuner) {
  if (result.finished) {
    return concat("The ", tuner == Tuner::kLora ? "adapter" : "model", " is in ", result.folder.string());
  }
  if (result.folder.empty()) return "The run stopped before it had anything to save.";
  return concat("The run is saved in ", result.folder.string(), ". The same command with --resume goes on from there.");
}

}  // namespace

void run_train(const Options& typed, World& world) {
  const Options options = with_those_of_earlier_run(typed, world);
  const TrainSettings settings = train_settings(options, world);
  const OutputSettings output = output_settings(options, settings);
  const std::optional<LineSocket> caller = find_caller();
  const auto tell = [&](const char* key, const Json& value) {
    if (caller && world.leads()) caller->write_line(to_line({{key, value}}));
  };
  LongRunSettings long_run = long_run_settings(options, settings, output);
  long_run.continuation = continuation(options, output, world);
  const TrainResult result =
      train(settings, output, long_run, world, [&](const Json& metrics) { tell("step", metrics); });
  const Json summary{{"output", result.folder.string()},
                     {"steps", result.steps},
                     {"loss", result.last_loss ? Json(*result.last_loss) : Json()},
                     {"finished", result.finished}};
  print_result(options, world, summary, describe(result, settings.tuning.tuner));
  tell("result", summary);
  if (!result.finished) throw Unfinished();
}

}  // namespace gloam::cli
