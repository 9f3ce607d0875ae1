// What a command writes, and where.
#include "cli/settings.h"

namespace gloam::cli {
namespace {

using enum Kind;

// clang-format off
constexpr auto kOutput = std::to_array<Option>({
    {"output-dir", kText, "FOLDER", "", kTraining | kConverting, "where the results go"},
    {"overwrite", kFlag, "", "false", kTraining | kConverting, "replace the results that it holds"},
    {"resume", kFlag, "", "false", kTraining, "go on from its newest checkpoint, on any layout"},
    {"save-steps", kInteger, "N", "0", kTraining, "write checkpoint-STEP/ every N steps; 0 writes none"},
    {"save-dtype", kChoice, "float32|bfloat16|fp8", "", kTraining | kConverting, "the precision of saved weights; fp8 is the form that the family is published in (default: each as it came, and float32 for adapters)"},
    {"max-shard-size", kBytes, "SIZE", "5GB", kConverting, "the most bytes of weights in one file"},
    {"logprobs", kText, "FILE", "", kEval, "write each token's log-probability, a JSON line for each sample"},
    {"limit", kInteger, "N", "", kPreview, "show the first N samples (default: 3, and all with --json)", 1},
    {"json", kFlag, "", "false", kAll, "print the result as JSON"},
});
// clang-format on

std::optional<at::ScalarType> precision(const Options& options, const std::string& name) {
  if (!options.find<std::string>(name)) return std::nullopt;
  return options.choose<at::ScalarType>(
      name, {{"float32", at::kFloat}, {"bfloat16", at::kBFloat16}, {"fp8", at::kFloat8_e4m3fn}});
}

}  // namespace

constinit const Section kOutputSection{"Output", false, kOutput};

OutputSettings output_settings(const Options& options, const TrainSettings& settings) {
  const auto resume = options.get<bool>("resume");
  const auto overwrite = options.get<bool>("overwrite");
  require<UsageError>(!resume || !overwrite, "--resume and --overwrite contradict each other. Choose one.");
  require<UsageError>(settings.tuning.tuner != Tuner::kLora || precision(options, "save-dtype") != at::kFloat8_e4m3fn,
                      "--save-dtype fp8 is for checkpoints, and --tuner lora saves an adapter. Leave it out, and merge "
                      "afterwards with `gloam export --save-dtype fp8`.");
  const Existing otherwise = overwrite ? Existing::kOverwrite : Existing::kRefuse;
  // Naming a default that depends on other options is no change either.
  Json defining = options.defining_result();
  const TuningSettings& tuning = settings.tuning;
  defining["--learning-rate"] = settings.schedule.peak;
  if (!settings.job.sources.adapter) {
    defining.update({{"--lora-rank", tuning.new_rank()},
                     {"--lora-alpha", tuning.new_alpha()},
                     {"--target-modules", tuning.new_targets()}});
  }
  return {options.get<std::string>("output-dir"), resume ? Existing::kResume : otherwise,
          options.get<int64_t>("save-steps"), precision(options, "save-dtype"), defining};
}

ExportSettings export_settings(const Options& options) {
  return {options.get<std::string>("output-dir"), options.get<bool>("overwrite"), precision(options, "save-dtype"),
          options.get<int64_t>("max-shard-size")};
}

}  // namespace gloam::cli
