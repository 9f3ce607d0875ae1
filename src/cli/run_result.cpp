#include "cli/run_result.h"

#include "base/log.h"
#include "cli/settings.h"
#include "cli/settings/long_runs.h"
#include "device/gpu.h"
#include "formats/peft.h"
#include "run/run_folder.h"

namespace gloam::cli {
namespace {

// A run's folder and precision are not meant for its export, and its leave to overwrite is not for another folder.
void forget_output_of_run(Options& options, const fs::path& run) {
  require<UsageError>(options.flagged("output-dir"), "the recipe's output-dir, ", run.string(),
                      ", is the folder of its training run. Name one for the exported model with --output-dir.");
  for (const char* name : {"overwrite", "save-dtype"}) {
    if (!options.flagged(name)) options.set(name, nullptr);
  }
}

void choose_result(Options& options, const fs::path& run) {
  const fs::path result = final_folder(run);
  const bool is_adapter = fs::exists(result / kAdapterConfigFile);
  // A recipe with no model had its base named by a flag, and still needs that.
  if (options.flagged("adapter") || (options.flagged("model") && (options.in_recipe("model") || !is_adapter))) return;
  if (!has_finished(run)) {
    require(options.command() != kExport, "the run in ", run.string(),
            " has not finished, so it has no result. To export a checkpoint, name it with --adapter or --model.");
    return log::info("The run in ", run.string(), " has no result yet, so this is the model that it starts from.");
  }
  options.set(is_adapter ? "adapter" : "model", result.string());
  if (!options.flagged("dense-warmup")) options.set("dense-warmup", nullptr);
  // The result has the template, with what it was taught. One of format 1 does not.
  if (!options.flagged("chat-template") && started_record(run).at("format_version") > 1) {
    options.set("chat-template", nullptr);
  }
  log::info("Using the run's result, ", result.string(), ". --model or --adapter names another.");
}

void choose_held_out(Options& options) {
  if (options.flagged("dataset") || options.given("prompt") || options.get<double>("eval-share") > 0) return;
  const std::optional<Json> sets = options.in_recipe("eval-dataset");
  if (!sets) return log::info("The recipe holds no data out, so this is the data that the run was trained on.");
  options.set("eval-dataset", *sets);
  const NamedSource first = eval_sets(options).front();
  options.set("dataset", Json::array({first.source.string()}));
  if (!options.flagged("max-rows")) options.set("max-rows", nullptr);
  log::info("Using the run's held-out set, ", first.source.string(), ". --dataset names another.");
}

// The recipe's share and its number of rows are those of the recipe's data.
void use_all_of_other_data(Options& options) {
  const std::optional<Json> own = options.in_recipe("dataset");
  if (!own || options.find<Json>("dataset") == own) return;
  for (const char* name : {"eval-share", "max-rows"}) {
    if (!options.flagged(name)) options.set(name, nullptr);
  }
}

void use_run(Options& options) {
  const std::optional<Json> folder = options.in_recipe("output-dir");
  if (!folder) return;
  const fs::path run = folder->get<std::string>();
  if (options.command() == kExport) {
    if (!options.in_recipe("dataset") && started_record(run).is_null()) return;  // a recipe for the export
    forget_output_of_run(options, run);
  }
  choose_result(options, run);
  if ((options.command() & (kEval | kGenerate)) != 0 && has_finished(run)) choose_held_out(options);
}

}  // namespace

Options with_result_of_recipe(Options options, World& world) {
  use_all_of_other_data(options);
  use_run(options);
  return with_adapters_base(std::move(options), world);
}

Options for_answering(Options options, World& world) {
  std::vector<std::string> names{"batch-size", "num-generations"};
  if (world.size() == 1) {
    names.insert(names.end(), {"tensor-parallel", "context-parallel", "pipeline-parallel", "expert-parallel"});
  }
  if (gpu() == nullptr) names.emplace_back("offload");
  std::erase_if(names, [&](const std::string& name) { return !options.given(name) || options.flagged(name); });
  // A recipe with no output-dir may have been written for this command.
  if (!options.in_recipe("output-dir")) names.clear();
  for (const std::string& name : names) options.set(name, nullptr);
  if (!names.empty()) {
    log::info("These keys of the recipe are for its training run, and are left out: ", join(names), ".");
  }
  return with_result_of_recipe(std::move(options), world);
}

}  // namespace gloam::cli
