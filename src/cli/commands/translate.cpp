#include "base/log.h"
#include "cli/commands.h"
#include "cli/foreign/translation.h"

namespace gloam::cli {

void run_translate(const Options& options, World& /*world*/) {
  const std::optional<std::string>& file = options.file();
  require<UsageError>(file.has_value(),
                      "`gloam translate` needs another trainer's recipe, or a script that starts it.");
  foreign::Job job = foreign::read_job(file.value_or(""));
  const int64_t devices = options.find<int64_t>("devices").value_or(job.devices.value_or(1));
  const foreign::Translation translation = foreign::translate(std::move(job), devices);

  std::string recipe = concat("# The batch is that of the original on ", counted(devices, "device"), ".\n");
  for (const Section& section : option_sections()) {
    for (const Option& option : section.options) {
      const std::string name(option.name);
      if ((option.commands & kTrain) == 0 || !translation.recipe.contains(name)) continue;
      recipe += concat(name, ": ", to_line(translation.recipe[name]), "\n");  // JSON is YAML
    }
  }
  print(recipe);
  for (const std::string& note : translation.notes) log::info(note);
}

}  // namespace gloam::cli
