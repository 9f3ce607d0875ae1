// What a run learns from: demonstrations, preferences, rewards or a teacher.
#include "cli/settings.h"
#include "cli/values.h"

namespace gloam::cli {
namespace {

using enum Kind;
using Texts = std::vector<std::string>;

constexpr unsigned kMeasuring = kTraining | kEval;

// clang-format off
constexpr auto kObjective = std::to_array<Option>({
    {"objective", kChoice, "sft|dpo|ipo|simpo|orpo|kto|grpo|distill", "sft", kMeasuring | kPreview | kPrepare, "sft learns from answers, the next four from pairs of them, kto from labelled ones, and the last two from the model's own answers to prompts"},
    {"beta", kNumber, "X", "", kTraining, "the scale of a preference, or under grpo and distill the weight of a KL term (default: 0.1, 2 for simpo, and no KL term)"},
    {"simpo-gamma", kNumber, "X", "0.5", kTraining, "the margin that simpo aims for"},
    {"sft-coef", kNumber, "X", "", kTraining, "add the sft loss of the preferred answers, with this weight (default: 0, and 1 for orpo)"},
    {"desirable-weight", kNumber, "X", "1", kTraining, "under kto, the weight of an answer that is labelled true"},
    {"undesirable-weight", kNumber, "X", "1", kTraining, "and of one that is labelled false"},
    {"reward", kRepeated, "FILE.py:FUNCTION", "", kMeasuring | kPreview | kPrepare, "scores grpo's answers, and is called as TRL calls it; or exact_match, numeric_answer or tool_call; repeat it to add more"},
    {"reward-weights", kList, "X,Y", "", kMeasuring, "one for each --reward (default: 1 each)"},
    {"num-generations", kInteger, "N", "", kTraining, "answers for each prompt (default: 8, and 1 for distill)", 1, 65536},
    {"max-new-tokens", kInteger, "N", "1024", kMeasuring, "cut an answer after so many", 1},
    {"temperature", kNumber, "X", "1", kMeasuring, "of the answers, and of the log-probabilities that are trained"},
    {"stop-token", kRepeated, "TEXT", "", kMeasuring, "one more token that ends an answer; repeat it to add more"},
    {"stop-id", kRepeated, "N", "", kMeasuring, "the same, by its id"},
    {"scale-rewards", kChoice, "group|batch|none", "group", kTraining, "whose standard deviation an advantage is divided by"},
    {"num-iterations", kInteger, "N", "1", kTraining, "updates from each step's answers", 1, 1024},
    {"clip-low", kNumber, "X", "", kTraining, "later updates stop lowering a probability that has fallen by this share (default: 0.2, and 3e-4 for sequences)", 0, 1},
    {"clip-high", kNumber, "X", "", kTraining, "and stop raising one that has risen by this share (default: 0.28, and 4e-4 for sequences)"},
    {"importance-sampling-level", kChoice, "token|sequence", "token", kTraining, "clip each token, or each answer as GSPO does"},
    {"loss-mean", kChoice, "token|sequence", "", kTraining, "whether all tokens of a step weigh the same, or all answers (default: as --importance-sampling-level)"},
    {"max-sampler-ratio", kNumber, "X", "2", kTraining, "mask a token whose probabilities under the trainer and the sampler differ by more than this factor", 1},
    {"routing-replay", kFlag, "", "false", kTraining, "train each token with the experts that the sampler chose for it"},
});

constexpr auto kRollouts = std::to_array<Option>({
    {"teacher", kText, "FOLDER|ID|URL", "", kMeasuring, "what distill learns from: a checkpoint with the same vocabulary, or a vLLM or SGLang that serves one"},
    {"sampler", kText, "URL", "", kTraining, "have this vLLM or SGLang draw the answers; it must serve --model, and be able to read --output-dir"},
    {"server-timeout", kDuration, "TIME", "10m", kTrain | kPlan | kEval, "how long to wait for a reply of either; their key is read from GLOAM_SERVER_API_KEY"},
    {"reward-timeout", kDuration, "TIME", "10m", kMeasuring, "how long a reward function may take for the answers of a step"},
    {"answers-in-flight", kInteger, "N", "", kMeasuring, "that gloam draws at once, over all ranks together (default: 64 for each data- and context-parallel rank)", 1},
    {"max-sampler-gap", kNumber, "X", "0.25", kTraining, "stop if the sampler's log-probabilities are further than this from the trainer's, in the mean", 1e-9},
    {"save-rollouts", kFlag, "", "false", kTraining, "write every answer to rollouts.jsonl"},
});
// clang-format on

std::string objective_of(const Options& options) { return options.find<std::string>("objective").value_or("sft"); }

// An option of another objective most likely means that --objective was forgotten.
void check_bearing(const Options& options) {
  const std::string objective = objective_of(options);
  const auto only_for = [&](const Texts& objectives, std::initializer_list<const char*> names) {
    if (std::ranges::count(objectives, objective) > 0) return;
    for (const char* name : names) {
      require<UsageError>(options.given("objective") || !options.given(name), "--", name, " is for --objective ",
                          join(objectives), ". Name the objective, or leave it out.");
    }
    options.warn_unused(names, concat("--objective ", objective).c_str());
  };
  only_for({"dpo", "ipo", "simpo", "orpo", "kto", "grpo", "distill"}, {"beta"});
  only_for({"dpo", "ipo", "simpo", "orpo", "kto"}, {"sft-coef"});
  only_for({"simpo"}, {"simpo-gamma"});
  only_for({"kto"}, {"desirable-weight", "undesirable-weight"});
  only_for({"grpo"}, {"reward", "reward-weights", "reward-timeout", "scale-rewards"});
  only_for({"distill"}, {"teacher"});
  only_for({"grpo", "distill"},
           {"num-generations", "max-new-tokens", "temperature", "stop-token", "stop-id", "num-iterations", "clip-low",
            "clip-high", "importance-sampling-level", "loss-mean", "max-sampler-ratio", "routing-replay", "sampler",
            "answers-in-flight", "max-sampler-gap", "save-rollouts"});
}

Json defaults_of(const std::string& objective, const std::string& level) {
  if (objective == "sft") return Json::object();
  if (objective != "grpo" && objective != "distill") {
    return {{"beta", objective == "simpo" ? 2.0 : 0.1}, {"sft-coef", objective == "orpo" ? 1.0 : 0.0}};
  }
  return {{"beta", 0.0},
          {"num-generations", objective == "distill" ? 1 : 8},
          {"clip-low", level == "token" ? 0.2 : 3e-4},
          {"clip-high", level == "token" ? 0.28 : 4e-4},
          {"loss-mean", level}};
}

// A resolved recipe spells its objective's defaults out. Under another objective they would make another loss.
void refuse_inherited_defaults(const Options& options) {
  const Json theirs = defaults_of(options.in_recipe("objective").value_or("sft"),
                                  options.in_recipe("importance-sampling-level").value_or("token"));
  const Json own = objective_defaults(options);
  for (const auto& item : own.items()) {
    const std::string& name = item.key();
    const Json& value = item.value();
    const Json in_recipe = options.in_recipe(name).value_or(Json());
    require<UsageError>(!options.in_recipe("objective") || options.flagged(name) || in_recipe.is_null() ||
                            in_recipe == value || in_recipe != theirs.value(name, Json()),
                        "the recipe's ", name, " of ", excerpt(in_recipe),
                        " is the default of its own objective, and this one's is ", excerpt(value), ". Choose with --",
                        name, ".");
  }
}

// The option's value or its default. `eval` has few of them, and does not use the others.
template <typename Value>
Value setting(const Options& options, const std::string& name, const Value& without = {}) {
  return options.find<Value>(name).value_or(objective_defaults(options).value(name, without));
}

PreferenceSettings preference_settings(const Options& options) {
  const PreferenceSettings settings{.loss = options.choose<Preference>("objective", {{"dpo", Preference::kDpo},
                                                                                     {"ipo", Preference::kIpo},
                                                                                     {"simpo", Preference::kSimpo},
                                                                                     {"orpo", Preference::kOrpo},
                                                                                     {"kto", Preference::kKto}}),
                                    .beta = setting<double>(options, "beta"),
                                    .gamma = setting<double>(options, "simpo-gamma"),
                                    .sft_coefficient = setting<double>(options, "sft-coef"),
                                    .desirable_weight = setting<double>(options, "desirable-weight"),
                                    .undesirable_weight = setting<double>(options, "undesirable-weight")};
  require<UsageError>(settings.beta > 0, "--objective ", objective_of(options), " needs a --beta above 0.");
  require<UsageError>(settings.loss != Preference::kKto || options.find<int64_t>("batch-size") != 1,
                      "--objective kto takes its baseline from the other samples of a step, and so needs a "
                      "--batch-size above 1.");
  require<UsageError>(setting<double>(options, "mtp-loss-coef") == 0, "--mtp-loss-coef would teach the rejected ",
                      "answers to the MTP block. Leave it out under --objective ", objective_of(options), ".");
  return settings;
}

RewardSettings reward_settings(const Options& options) {
  require<UsageError>(options.given("reward"), "--objective grpo needs a --reward: FILE.py:FUNCTION, or one of ",
                      "exact_match, numeric_answer and tool_call.");
  const auto scaling = setting<std::string>(options, "scale-rewards");
  RewardSettings settings{.functions = options.get<Texts>("reward"),
                          .scaling = scaling == "batch" ? Scaling::kBatch : Scaling::kGroup,
                          .timeout = options.get<double>("reward-timeout")};
  if (scaling == "none") settings.scaling = Scaling::kNone;
  constexpr Option kWeight{"", kNumber, "", "", 0, "", -kLargestValue};
  for (const std::string& text : setting(options, "reward-weights", Texts(settings.functions.size(), "1"))) {
    settings.weights.push_back(parse_value(kWeight, text, "one of --reward-weights"));
  }
  require<UsageError>(settings.weights.size() == settings.functions.size(), "--reward-weights has ",
                      counted(std::ssize(settings.weights), "weight"), " for ",
                      counted(std::ssize(settings.functions), "reward"), ". Give one for each --reward.");
  return settings;
}

void check_servers(const Options& options, const OnPolicySettings& settings) {
  const bool asks_teacher = settings.teacher && is_url(*settings.teacher);
  require<UsageError>(!asks_teacher || settings.loss.temperature == 1,
                      "a server scores answers at temperature 1 only. Leave --temperature out, or give --teacher a "
                      "checkpoint.");
  if (!settings.sampler) {
    if (!asks_teacher && !options.given("server")) options.warn_unused({"server-timeout"}, "no server");
    return;
  }
  require<UsageError>(is_url(*settings.sampler), "--sampler is ", *settings.sampler,
                      ", but must be a server's URL, such as http://localhost:8000.");
  require<UsageError>(options.get<std::string>("tuner") == "lora",
                      "--sampler hands the server adapters, and so needs --tuner lora. Or let gloam sample by itself.");
  require<UsageError>(!settings.replays_routing,
                      "--routing-replay needs gloam's own sampler, which records its routing. Leave one of them out.");
  options.warn_unused({"answers-in-flight"}, "--sampler");
}

OnPolicySettings on_policy_settings(const Options& options) {
  const bool distils = objective_of(options) == "distill";
  const auto temperature = options.get<double>("temperature");
  const OnPolicySettings settings{
      .loss = {.temperature = temperature,
               .clip_low = setting<double>(options, "clip-low"),
               .clip_high = setting<double>(options, "clip-high"),
               .kl_coefficient = setting<double>(options, "beta"),
               .sequence_mean = setting<std::string>(options, "loss-mean") == "sequence",
               .sequence_ratio = setting<std::string>(options, "importance-sampling-level") == "sequence",
               .max_sampler_ratio = setting<double>(options, "max-sampler-ratio"),
               .max_sampler_gap = setting<double>(options, "max-sampler-gap")},
      .updates_per_step = setting<int64_t>(options, "num-iterations", 1),
      .sampling = {.rule = {.temperature = temperature},
                   .seed = options.get<uint64_t>("seed"),
                   .max_new_tokens = options.get<int64_t>("max-new-tokens"),
                   .answers_per_prompt = setting<int64_t>(options, "num-generations"),
                   .batch_size = options.find<int64_t>("answers-in-flight"),
                   .within_context = true},
      .stop_tokens = prompt_settings(options).stop_tokens,
      .sampler = options.find<std::string>("sampler"),
      .replays_routing = setting<bool>(options, "routing-replay"),
      .rewards = distils ? RewardSettings{} : reward_settings(options),
      .teacher = distils ? std::optional(options.get<std::string>("teacher")) : std::nullopt,
      .server_timeout = options.get<double>("server-timeout")};
  require<UsageError>(temperature > 0 || (options.command() == kEval && !distils), "--objective ",
                      objective_of(options),
                      " needs answers that are drawn at random, and so a --temperature above 0.");
  require<UsageError>(distils || settings.sampling.answers_per_prompt > 1,
                      "--objective grpo compares the answers to a prompt, and so needs --num-generations 2 or more.");
  check_servers(options, settings);
  return settings;
}

}  // namespace

constinit const Section kObjectiveSection{"Objective", true, kObjective};
constinit const Section kRolloutsSection{"Answers and servers under grpo and distill", false, kRollouts};

Example example_of(const Options& options) {
  const std::string objective = objective_of(options);
  if (objective == "sft") return Example::kDemonstration;
  if (objective == "grpo" || objective == "distill") return Example::kPrompt;
  return objective == "kto" ? Example::kVerdict : Example::kPair;
}

Json objective_defaults(const Options& options) {
  return defaults_of(objective_of(options), options.find<std::string>("importance-sampling-level").value_or("token"));
}

MethodSettings method_settings(const Options& options) {
  check_bearing(options);
  if (options.command() != kEval) refuse_inherited_defaults(options);
  const Example example = example_of(options);
  require<UsageError>(example == Example::kDemonstration || options.find<std::string>("tuner") != "indexer",
                      "--tuner indexer learns from attention alone, and has no use for --objective ",
                      objective_of(options), ".");
  if (example == Example::kPrompt) return on_policy_settings(options);
  if (!options.given("server")) options.warn_unused({"server-timeout"}, "no server");
  if (example == Example::kDemonstration) return SupervisedSettings();
  return preference_settings(options);
}

}  // namespace gloam::cli
