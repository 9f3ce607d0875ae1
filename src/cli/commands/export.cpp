#include "base/log.h"
#include "cli/commands.h"
#include "cli/run_result.h"
#include "cli/settings.h"

namespace gloam::cli {

void run_export(const Options& typed, World& world) {
  const Options options = with_result_of_recipe(typed, world);
  const ExportSettings settings = export_settings(options);
  Json result{{"output", settings.folder.string()}};
  const auto [loss, quantization_error] = export_model(sources(options), model_settings(options), settings);
  if (quantization_error) {
    result["quantization_error"] = *quantization_error;
    log::info("Rounding to four bits has changed those matrices by ", fixed(100 * *quantization_error, 1),
              "% of their norm.");
  }
  if (loss) {
    result.update({{"change_lost", loss->lost}, {"rounding_error", loss->error}});
    if (loss->error > 0) {
      log::info("Once rounded, the merged weights keep ", fixed(100 * (1 - loss->lost), 1),
                "% of the adapter's change, beside noise of ", fixed(100 * loss->error, 1), "% of its size.");
    }
  }
  print_result(options, world, result, "The model is in " + settings.folder.string());
}

}  // namespace gloam::cli
