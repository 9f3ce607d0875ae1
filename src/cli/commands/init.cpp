#include "cli/commands.h"
#include "cli/settings.h"

namespace gloam::cli {

void run_init(const Options& options, World& world) {
  const ExportSettings settings = export_settings(options);
  write_new_model(options.get<std::string>("config"), model_settings(options), options.get<uint64_t>("seed"), settings);
  print_result(options, world, {{"output", settings.folder.string()}}, "The model is in " + settings.folder.string());
}

}  // namespace gloam::cli
