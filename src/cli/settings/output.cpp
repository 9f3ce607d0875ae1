// What a command writes, and where.
#include "cli/continued_options.h"
#include "cli/resumed_options.h"
#include "cli/settings.h"
#include "run/run_folder.h"

namespace gloam::cli {
namespace {

using enum Kind;

// clang-format off
constexpr auto kOutput = std::to_array<Option>({
    {"output-dir", kText, "FOLDER", "", kTraining | kConverting, "where the results go"},
    {"overwrite", kFlag, "", "false", kTraining | kConverting, "replace the results that it holds"},
    {"resume", kFlag, "", "false", kTraining, "go on from its newest checkpoint, on any layout"},
    {"save-steps", kInteger, "N", "0", kTraining, "write checkpoint-STEP/ every N steps; with 0, --save-interval decides"},
    {"save-dtype", kChoice, "float32|bfloat16|fp8", "", kUpdating, "the precision of saved weights; fp8 is the form that the family is published in (default: each as it came, and float32 for adapters)"},
    {"save-dtype", kChoice, "float32|bfloat16|fp8|nvfp4|int4", "", kConverting, "the precision of saved weights; fp8 is the form that the family is published in; the last two round the routed experts, or all projections of a model without any (default: each as it came, and for init the dtype of the config)"},
    {"average", kList, "A,B", "", kExport, "write the mean of the weights of --model and of these other checkpoints"},
    {"max-shard-size", kBytes, "SIZE", "5GB", kConverting, "the most bytes of weights in one file"},
    {"log-max-logit", kFlag, "", "false", kUpdating, "log each step's largest attention logit, as --qk-clip does"},
    {"profile", kText, "STEPS", "", kTraining, "trace a step or a range of them, such as 5 or 5-7, into profile/, and print its time by scope"},
    {"profile-every", kInteger, "N", "", kTraining, "do that again every N steps", 1},
    {"logprobs", kText, "FILE", "", kEval, "write each token's log-probability, a JSON line for each sample"},
    {"limit", kInteger, "N", "", kPreview | kPlan, "show the first N samples or layouts (default: 3 samples or 5 layouts, and all with --json)", 1},
    {"json", kFlag, "", "false", kAll & ~(kChat | kEngine), "print the result as JSON"},
});
// clang-format on

ProfileSettings profile_settings(const Options& options) {
  const std::optional<std::string> text = options.find<std::string>("profile");
  const std::optional<int64_t> every = options.find<int64_t>("profile-every");
  if (!text) return {every ? Range{*every, *every + 1} : Range{}, every};
  const std::vector<std::string> ends = split(*text, '-');
  const auto is_step = [](const std::string& word) {
    return !word.empty() && word.size() < 10 && word.find_first_not_of("0123456789") == std::string::npos;
  };
  const bool readable = ends.size() <= 2 && std::ranges::all_of(ends, is_step);
  const Range steps = readable ? Range{std::stoll(ends.front()), std::stoll(ends.back()) + 1} : Range{};
  require<UsageError>(steps.begin > 0 && !steps.empty(), "--profile is \"", *text,
                      "\", but must be a step or a range of them, counted from 1: 5, or 5-7.");
  require<UsageError>(every.value_or(steps.size()) >= steps.size(), "--profile ", *text,
                      " is longer than --profile-every ", every.value_or(0), ".");
  return {steps, every};
}

}  // namespace

constinit const Section kOutputSection{"Output", false, kOutput};

std::optional<at::ScalarType> saved_type(const Options& options) {
  const std::optional<std::string> name = options.find<std::string>("save-dtype");
  if (!name) return std::nullopt;
  require<UsageError>(name != "fp8" || options.find<std::string>("tuner") != "lora",
                      "--save-dtype fp8 is for checkpoints, and --tuner lora saves an adapter. Leave it out, and merge "
                      "afterwards with `gloam export --save-dtype fp8`.");
  return options.choose<at::ScalarType>(
      "save-dtype", {{"float32", at::kFloat}, {"bfloat16", at::kBFloat16}, {"fp8", at::kFloat8_e4m3fn}});
}

void keep_from_resumed_run(const Options& options, World& world, TrainSettings& settings) {
  const std::optional<std::string> folder = options.find<std::string>("output-dir");
  const bool resumes = folder && options.get<bool>("resume");
  if (!resumes && !options.given("continue-from")) return;
  const Json record = world.from_leader([&] {
    const Json own = resumes ? resumed_record(folder.value_or("")) : Json();
    return own.is_null() ? record_of_like_phase(options) : own;
  });
  if (record.is_null()) return;
  settings.earlier_micro_batches = record.value("passes", Json());
  if (options.get<std::string>("dtype") != "auto") return;
  const bool rounded = record.at("identity").value("--dtype", Json()) == dtype_name(at::kBFloat16);
  settings.job.execution.type = rounded ? at::kBFloat16 : at::kFloat;
}

OutputSettings output_settings(const Options& options, const TrainSettings& settings) {
  const auto resume = options.get<bool>("resume");
  const auto overwrite = options.get<bool>("overwrite");
  require<UsageError>(!resume || !overwrite, "--resume and --overwrite contradict each other. Choose one.");
  const Existing otherwise = overwrite ? Existing::kOverwrite : Existing::kRefuse;
  // Naming a default that depends on other options is no change either.
  Json defining = options.defining_result();
  const TuningSettings& tuning = settings.tuning;
  defining["--dtype"] = dtype_name(settings.job.execution.type);
  defining["--learning-rate"] = settings.schedule.peak;
  const Json of_objective = objective_defaults(options);
  for (const auto& item : of_objective.items()) {
    if (!options.given(item.key())) defining["--" + item.key()] = item.value();
  }
  if (!settings.job.sources.adapter) {
    defining.update({{"--lora-rank", tuning.new_rank()},
                     {"--lora-alpha", tuning.new_alpha()},
                     {"--target-modules", tuning.new_targets()}});
  }
  return {options.get<std::string>("output-dir"),
          resume ? Existing::kResume : otherwise,
          options.get<int64_t>("save-steps"),
          saved_type(options),
          defining,
          lasting_options(options),
          profile_settings(options)};
}

ExportSettings export_settings(const Options& options) {
  const std::optional<std::string> type = options.find<std::string>("save-dtype");
  const bool four_bits = type == "nvfp4" || type == "int4";
  const auto averaged = options.find<std::vector<std::string>>("average").value_or(std::vector<std::string>());
  require<UsageError>(
      averaged.empty() || !options.given("adapter"),
      "--average takes whole models, as the mean of factors is not that of their products. Merge each adapter first.");
  return {options.get<std::string>("output-dir"),
          options.get<bool>("overwrite"),
          four_bits ? std::nullopt : saved_type(options),
          options.get<int64_t>("max-shard-size"),
          new_indexers(options),
          four_bits ? type : std::nullopt,
          {averaged.begin(), averaged.end()}};
}

}  // namespace gloam::cli
