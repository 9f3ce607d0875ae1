#include "base/log.h"
#include "cli/commands.h"
#include "cli/settings.h"

namespace gloam::cli {

void run_export(const Options& options, World& world) {
  const ExportSettings settings = export_settings(options);
  Json result{{"output", settings.folder.string()}};
  if (const std::optional<MergeLoss> loss = export_model(sources(options), model_settings(options), settings)) {
    result.update({{"change_lost", loss->lost}, {"rounding_error", loss->error}});
    if (loss->error > 0) {
      log::info("Rounding the merged weights lost ", fixed(100 * loss->lost, 1), "% of the adapter's change, and left ",
                "an error of ", fixed(100 * loss->error, 1), "% of its size. --save-dtype float32 keeps all of it.");
    }
  }
  print_result(options, world, result, "The model is in " + settings.folder.string());
}

}  // namespace gloam::cli
