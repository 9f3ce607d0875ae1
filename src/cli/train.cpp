#include "cli/commands.h"
#include "cli/settings.h"
#include "train/trainer.h"

namespace gloam::cli {

void run_train(const Options& options, World& world) {
  const TrainSettings settings = train_settings(options);
  const TrainResult result = train(settings, output_settings(options, settings), world);
  print_result(
      options, world,
      {{"output", result.folder.string()},
       {"steps", result.steps},
       {"loss", result.last_loss ? Json(*result.last_loss) : Json()}},
      concat("The ", settings.tuning.tuner == Tuner::kLora ? "adapter" : "model", " is in ", result.folder.string()));
}

}  // namespace gloam::cli
