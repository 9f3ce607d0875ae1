#include "cli/caller.h"
#include "cli/commands.h"
#include "cli/settings/long_runs.h"
#include "tasks/remote_engine.h"

namespace gloam::cli {

void run_engine(const Options& options, World& world) {
  std::optional<LineSocket> caller = find_caller();
  if (!caller) fail<UsageError>("`gloam engine` is for Python to start: gloam.Engine(model=...) does that.");
  const EngineSettings engine = engine_settings(options);
  serve_engine({.sources = sources(options),
                .engine = engine,
                .text_options = text_options(options),
                .max_length = options.find<int64_t>("max-length"),
                .learning_rate = learning_rate(options, engine.tuning.tuner),
                .saved_type = saved_type(options)},
               *caller, world);
}

}  // namespace gloam::cli
