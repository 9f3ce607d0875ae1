#include "cli/commands.h"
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
  const Options options = with_those_of_resumed_run(typed, world);
  const TrainSettings settings = train_settings(options, world);
  const OutputSettings output = output_settings(options, settings);
  const TrainResult result = train(settings, output, long_run_settings(options, settings, output), world);
  print_result(options, world,
               {{"output", result.folder.string()},
                {"steps", result.steps},
                {"loss", result.last_loss ? Json(*result.last_loss) : Json()},
                {"finished", result.finished}},
               describe(result, settings.tuning.tuner));
  if (!result.finished) throw Unfinished();
}

}  // namespace gloam::cli
