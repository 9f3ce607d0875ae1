#include "cli/commands.h"
#include "cli/settings.h"

namespace gloam::cli {

void run_export(const Options& options, World& world) {
  const ExportSettings settings = export_settings(options);
  export_model(sources(options), model_settings(options), settings);
  print_result(options, world, {{"output", settings.folder.string()}}, "The model is in " + settings.folder.string());
}

}  // namespace gloam::cli
