// What trains, and how.
#include "cli/settings.h"

namespace gloam::cli {
namespace {

using enum Kind;

constexpr double kBelowOne = 1 - 1e-12;
constexpr double kLoraRate = 2e-4;
constexpr double kFullRate = 2e-5;
constexpr double kIndexerRate = 1e-3;

// clang-format off
constexpr auto kTuning = std::to_array<Option>({
    {"tuner", kChoice, "lora|full|indexer", "lora", kTraining, "what trains; full leaves out indexers, router biases and the MTP block, unless an option brings one in"},
    {"tuner", kChoice, "lora|full|none", "lora", kEngine, "what trains; with none, the engine only scores and generates"},
    {"lora-rank", kInteger, "N", "", kUpdating, "the rank of a new adapter (default: 16)", 1, 65536},
    {"lora-alpha", kNumber, "X", "", kUpdating, "it adds alpha / rank times B A (default: twice the rank, and the rank under --nora)", 1e-9},
    {"nora", kChoice, "off|on|init", "off", kUpdating, "scale the columns of A to length 1: in every forward pass, or once at the start"},
    {"use-rslora", kFlag, "", "false", kUpdating, "a new adapter adds alpha / sqrt(rank) times B A, as in rank-stabilised LoRA"},
    {"lora-dropout", kNumber, "P", "", kUpdating, "the share of an adapter's inputs that SFT sets to zero; kv_b_proj, routed experts and the head take none (default: that of --adapter, or else 0)", 0, kBelowOne},
    {"target-modules", kList, "A,B", "", kUpdating, "module names as in PEFT; all-linear leaves out indexers, routers, routed experts and the head; experts adds the routed experts; vllm is what vLLM applies of all-linear (default: served, which is what both vLLM and SGLang apply of it)"},
    {"modules-to-save", kList, "A,B", "", kUpdating, "modules that train whole beside the adapter and are saved in it, such as lm_head, embed_tokens, norm or mlp.gate"},
    {"train-only", kList, "A,B", "", kUpdating, "of what would train, only the tensors that match one of these patterns, such as layers.70-77 or self_attn"},
    {"freeze", kList, "A,B", "", kUpdating, "leave the tensors that match one of these patterns as they are; it wins over --train-only"},
    {"optimizer", kChoice, "adamw|muon|sgd", "adamw", kUpdating, "AdamW as in torch; Muon for the layers' matrices and AdamW for the rest; or SGD with no momentum"},
    {"muon-split", kFlag, "", "true", kUpdating, "orthogonalise MLA's up-projections head by head"},
    {"muon-momentum", kNumber, "X", "0.95", kUpdating, "the decay of Muon's Nesterov momentum", 0, kBelowOne},
    {"learning-rate", kNumber, "X", "", kTraining, "the peak rate (default: 2e-4 for lora, 2e-5 for full, 1e-3 for indexer; a tenth of that for preferences and grpo)"},
    {"learning-rate", kNumber, "X", "", kEngine, "for a step that names none (default: 2e-4 for lora, 2e-5 for full)"},
    {"lr-scheduler", kChoice, "constant|linear|cosine|wsd", "cosine", kTraining, "how the rate falls after warm-up"},
    {"warmup-steps", kInteger, "N", "0", kTraining, "steps over which the rate rises from 0"},
    {"warmup-ratio", kNumber, "X", "0", kTraining, "the same, as a share of the run", 0, 1},
    {"decay-ratio", kNumber, "X", "0.1", kTraining, "the last share of the run, over which wsd falls linearly", 0, 1},
    {"min-learning-rate", kNumber, "X", "0", kTraining, "the rate that the schedule falls to"},
    {"adam-beta1", kNumber, "X", "0.9", kUpdating, "the decay of AdamW's mean gradient", 0, kBelowOne},
    {"adam-beta2", kNumber, "X", "0.999", kUpdating, "the decay of its mean squared gradient", 0, kBelowOne},
    {"adam-epsilon", kNumber, "X", "1e-8", kUpdating, "added to the root of the latter", 1e-30},
    {"weight-decay", kNumber, "X", "0", kUpdating, "for trained tensors of two or more dimensions"},
    {"max-grad-norm", kNumber, "X", "1", kUpdating, "clip the gradient to this global norm; 0 turns that off"},
});
// clang-format on

// The other objectives compare log-probabilities with those of a reference or a sampler, which dropout would blur.
std::optional<double> dropout_of(const Options& options) {
  const std::optional<double> asked = options.find<double>("lora-dropout");
  const std::string objective = options.find<std::string>("objective").value_or("sft");
  if (objective == "sft") return asked;
  require<UsageError>(asked.value_or(0) == 0, "--objective ", objective, " takes no --lora-dropout, since its loss ",
                      "compares log-probabilities, which dropout would blur. Leave the option out.");
  return 0;
}

TuningSettings tuning_settings(const Options& options) {
  const auto tuner = options.choose<Tuner>(
      "tuner", {{"lora", Tuner::kLora}, {"full", Tuner::kFull}, {"indexer", Tuner::kIndexer}, {"none", Tuner::kNone}});
  if (tuner != Tuner::kLora) {
    const std::string flag = "--tuner " + options.get<std::string>("tuner");
    require<UsageError>(!options.given("adapter") || tuner == Tuner::kNone, flag,
                        " cannot start from --adapter. Merge it first with `gloam export`.");
    options.warn_unused(
        {"lora-rank", "lora-alpha", "lora-dropout", "use-rslora", "target-modules", "modules-to-save", "nora"},
        flag.c_str());
  }
  const auto list = [&](const char* name) {
    return options.find<std::vector<std::string>>(name).value_or(std::vector<std::string>());
  };
  TuningSettings tuning{
      .tuner = tuner,
      .rank = options.find<int64_t>("lora-rank"),
      .alpha = options.find<double>("lora-alpha"),
      .targets = list("target-modules"),
      .whole_modules = tuner == Tuner::kLora ? list("modules-to-save") : std::vector<std::string>(),
      .train_only = list("train-only"),
      .freeze = list("freeze"),
      .dropout = dropout_of(options),
      .rank_stabilised = options.get<bool>("use-rslora"),
      .seed = options.get<uint64_t>("seed"),
      .nora = options.choose<Nora>("nora", {{"off", Nora::kOff}, {"on", Nora::kAlways}, {"init", Nora::kAtStart}})};
  read_recipe_settings(options, tuning);
  return tuning;
}

OptimizerSettings optimizer_settings(const Options& options) {
  const auto algorithm = options.choose<Algorithm>(
      "optimizer", {{"adamw", Algorithm::kAdamW}, {"muon", Algorithm::kMuon}, {"sgd", Algorithm::kSgd}});
  if (algorithm != Algorithm::kMuon) options.warn_unused({"muon-split", "muon-momentum"}, "any --optimizer but muon");
  if (algorithm == Algorithm::kSgd) {
    options.warn_unused({"adam-beta1", "adam-beta2", "adam-epsilon"}, "--optimizer sgd");
  }
  return {algorithm,
          options.get<double>("adam-beta1"),
          options.get<double>("adam-beta2"),
          options.get<double>("adam-epsilon"),
          options.get<double>("weight-decay"),
          options.get<bool>("muon-split"),
          options.get<double>("muon-momentum")};
}

RateSchedule rate_schedule(const Options& options, Tuner tuner) {
  const RateSchedule schedule{.decay = options.choose<Decay>("lr-scheduler", {{"constant", Decay::kConstant},
                                                                              {"linear", Decay::kLinear},
                                                                              {"cosine", Decay::kCosine},
                                                                              {"wsd", Decay::kWarmupStableDecay}}),
                              .peak = learning_rate(options, tuner),
                              .floor = options.get<double>("min-learning-rate"),
                              .warmup_steps = options.get<int64_t>("warmup-steps"),
                              .warmup_ratio = options.get<double>("warmup-ratio"),
                              .decay_ratio = options.get<double>("decay-ratio")};
  require<UsageError>(schedule.floor <= schedule.peak, "--min-learning-rate ", schedule.floor,
                      " is above --learning-rate ", schedule.peak, ".");
  if (schedule.warmup_steps > 0 && schedule.warmup_ratio > 0) options.warn_unused({"warmup-ratio"}, "--warmup-steps");
  if (schedule.decay == Decay::kConstant) options.warn_unused({"min-learning-rate"}, "--lr-scheduler constant");
  if (schedule.decay != Decay::kWarmupStableDecay) options.warn_unused({"decay-ratio"}, "any --lr-scheduler but wsd");
  return schedule;
}

}  // namespace

constinit const Section kTuningSection{"Tuning", true, kTuning};

double learning_rate(const Options& options, Tuner tuner) {
  const std::string objective = options.find<std::string>("objective").value_or("sft");
  const bool imitates = objective == "sft" || objective == "distill";
  const double usual = (tuner == Tuner::kLora ? kLoraRate : kFullRate) / (imitates ? 1 : 10);
  return options.find<double>("learning-rate").value_or(tuner == Tuner::kIndexer ? kIndexerRate : usual);
}

EngineSettings engine_settings(const Options& options) {
  EngineSettings settings{model_settings(options), mesh_settings(options), execution_settings(options)};
  if (options.command() != kEngine) return settings;
  settings.tuning = tuning_settings(options);
  settings.optimizer = optimizer_settings(options);
  settings.max_gradient_norm = options.get<double>("max-grad-norm");
  return settings;
}

TrainSettings train_settings(const Options& options, World& world) {
  JobSettings job = job_settings(options);
  const TuningSettings tuning = tuning_settings(options);
  job.model.mtp_steps = tuning.losses.mtp_steps;
  TrainSettings settings{job,
                         tuning,
                         order_settings(options, job),
                         optimizer_settings(options),
                         rate_schedule(options, tuning.tuner),
                         options.get<double>("max-grad-norm"),
                         options.get<int64_t>("skip-steps"),
                         options.get<bool>("restart-schedule")};
  keep_from_resumed_run(options, world, settings);
  return settings;
}

}  // namespace gloam::cli
