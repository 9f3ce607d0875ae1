#include "cli/settings.h"

#include "base/log.h"

namespace gloam::cli {
namespace {

constexpr double kLoraRate = 2e-4;
constexpr double kFullRate = 2e-5;

std::optional<at::ScalarType> precision(const Options& options, const std::string& name) {
  if (!options.find<std::string>(name)) return std::nullopt;
  return options.choose<at::ScalarType>(name, {{"float32", at::kFloat}, {"bfloat16", at::kBFloat16}});
}

// A flag may switch a recipe's tuner or optimizer, and leave some of its keys with nothing to do.
void warn_unused(const Options& options, std::initializer_list<const char*> names, const char* reason) {
  for (const char* name : names) {
    if (options.given(name)) log::warning("--", name, " has no effect with ", reason, ".");
  }
}

TuningSettings tuning_settings(const Options& options) {
  const auto tuner = options.choose<Tuner>("tuner", {{"lora", Tuner::kLora}, {"full", Tuner::kFull}});
  const std::optional<double> dropout = options.find<double>("lora-dropout");
  require<UsageError>(
      dropout.value_or(0) == 0,
      "--lora-dropout must be 0. gloam trains without dropout, which absorbed attention cannot apply exactly.");
  if (tuner == Tuner::kFull) {
    require<UsageError>(!options.given("adapter"),
                        "--tuner full cannot start from --adapter. Merge it first with `gloam export`.");
    warn_unused(options, {"lora-rank", "lora-alpha", "target-modules"}, "--tuner full");
  }
  return {.tuner = tuner,
          .rank = options.find<int64_t>("lora-rank"),
          .alpha = options.find<double>("lora-alpha"),
          .targets = options.find<std::vector<std::string>>("target-modules").value_or(std::vector<std::string>()),
          .drop_dropout = dropout.has_value(),
          .seed = options.get<uint64_t>("seed")};
}

OptimizerSettings optimizer_settings(const Options& options) {
  const auto algorithm =
      options.choose<Algorithm>("optimizer", {{"adamw", Algorithm::kAdamW}, {"sgd", Algorithm::kSgd}});
  if (algorithm == Algorithm::kSgd) {
    warn_unused(options, {"adam-beta1", "adam-beta2", "adam-epsilon"}, "--optimizer sgd");
  }
  return {algorithm, options.get<double>("adam-beta1"), options.get<double>("adam-beta2"),
          options.get<double>("adam-epsilon"), options.get<double>("weight-decay")};
}

RateSchedule rate_schedule(const Options& options, Tuner tuner) {
  const RateSchedule schedule{
      .decay = options.choose<Decay>("lr-scheduler", {{"constant", Decay::kConstant},
                                                      {"linear", Decay::kLinear},
                                                      {"cosine", Decay::kCosine},
                                                      {"wsd", Decay::kWarmupStableDecay}}),
      .peak = options.find<double>("learning-rate").value_or(tuner == Tuner::kLora ? kLoraRate : kFullRate),
      .floor = options.get<double>("min-learning-rate"),
      .warmup_steps = options.get<int64_t>("warmup-steps"),
      .warmup_ratio = options.get<double>("warmup-ratio"),
      .decay_ratio = options.get<double>("decay-ratio")};
  require<UsageError>(schedule.floor <= schedule.peak, "--min-learning-rate ", schedule.floor,
                      " is above --learning-rate ", schedule.peak, ".");
  if (schedule.warmup_steps > 0 && schedule.warmup_ratio > 0) warn_unused(options, {"warmup-ratio"}, "--warmup-steps");
  if (schedule.decay == Decay::kConstant) warn_unused(options, {"min-learning-rate"}, "--lr-scheduler constant");
  if (schedule.decay != Decay::kWarmupStableDecay) warn_unused(options, {"decay-ratio"}, "any --lr-scheduler but wsd");
  return schedule;
}

}  // namespace

Sources sources(const Options& options) {
  return {options.get<std::string>("model"), options.find<std::string>("adapter")};
}

ModelSettings model_settings(const Options& options) {
  return {options.find<int64_t>("layers"), options.find<std::string>("index-pattern")};
}

DataSettings data_settings(const Options& options) {
  const auto files = options.get<std::vector<std::string>>("dataset");
  return {{files.begin(), files.end()},
          options.get<int64_t>("max-length"),
          options.choose<Overlong>(
              "overlong", {{"truncate", Overlong::kTruncate}, {"drop", Overlong::kDrop}, {"error", Overlong::kError}}),
          options.get<std::string>("earlier-reasoning")};
}

MeshSettings mesh_settings(const Options& options) {
  return {.tensor = options.get<int64_t>("tensor-parallel"),
          .context = options.get<int64_t>("context-parallel"),
          .pipeline = options.get<int64_t>("pipeline-parallel"),
          .expert = options.get<int64_t>("expert-parallel"),
          .sequence_parallel = options.get<bool>("sequence-parallel"),
          .zero = std::stoi(options.get<std::string>("zero"))};
}

ExecutionSettings execution_settings(const Options& options) {
  return {.type = precision(options, "dtype").value_or(at::kFloat),
          .attention = options.choose<AttentionForm>("attention", {{"auto", AttentionForm::kAuto},
                                                                   {"absorbed", AttentionForm::kAbsorbed},
                                                                   {"expanded", AttentionForm::kExpanded}}),
          .kernels = options.choose<ops::Kernels>(
              "kernels", {{"fast", ops::Kernels::kFast}, {"reference", ops::Kernels::kReference}}),
          .pass_tokens = options.find<int64_t>("micro-batch-tokens").value_or(1)};
}

JobSettings job_settings(const Options& options) {
  return {sources(options), model_settings(options), data_settings(options), mesh_settings(options),
          execution_settings(options)};
}

TrainSettings train_settings(const Options& options) {
  JobSettings job = job_settings(options);
  job.execution.recompute = options.choose<Recompute>(
      "recompute", {{"auto", Recompute::kAuto}, {"none", Recompute::kNone}, {"layer", Recompute::kLayer}});
  const TuningSettings tuning = tuning_settings(options);
  const OrderSettings order{options.get<int64_t>("batch-size"), options.find<int64_t>("max-steps"),
                            options.get<double>("epochs"), options.get<bool>("shuffle"), tuning.seed};
  return {job,
          tuning,
          order,
          optimizer_settings(options),
          rate_schedule(options, tuning.tuner),
          options.get<double>("max-grad-norm")};
}

OutputSettings output_settings(const Options& options, const TrainSettings& settings) {
  const auto resume = options.get<bool>("resume");
  const auto overwrite = options.get<bool>("overwrite");
  require<UsageError>(!resume || !overwrite, "--resume and --overwrite contradict each other. Choose one.");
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
