// What each step takes, where a run starts, and where it ends.
#include "cli/settings.h"
#include "cli/values.h"

namespace gloam::cli {
namespace {

using enum Kind;

constexpr double kMostTokens = 9e15;

// clang-format off
constexpr auto kBatches = std::to_array<Option>({
    {"batch-size", kInteger, "N", "8", kTraining, "samples in one step, or pairs, or prompts, over all ranks together", 1},
    {"batch-tokens", kInteger, "N", "", kTraining, "instead, a step takes whole samples for as long as they fit in N tokens, and at least one", 1},
    {"batch-ramp", kText, "N:TOKENS", "", kTraining, "begin with steps of N tokens, and grow them evenly to --batch-tokens over the first TOKENS of the run's first phase and those after it"},
    {"token-weights", kRepeated, "[TOKENS:]X,Y", "", kTraining, "each --dataset's share of the tokens; repeat it with the run's counts of tokens to move evenly from one mixture to the next"},
    {"shuffle", kFlag, "", "true", kTraining, "draw a new order of samples for each epoch"},
});

constexpr auto kLength = std::to_array<Option>({
    {"epochs", kNumber, "X", "1", kTraining, "times through the data", 1e-9, 1e6},
    {"max-steps", kInteger, "N", "", kTraining, "steps in the run, those of its earlier phases too, instead of --epochs", 1},
    {"max-tokens", kInteger, "N", "", kTraining, "end after the step that reaches so many tokens, such as 2e9, with those of earlier phases", 1, kMostTokens},
});

constexpr auto kPhases = std::to_array<Option>({
    {"continue-from", kText, "FOLDER", "", kTraining, "start with the weights, optimizer state, step and place in the data of this checkpoint, or of this run's newest; options that are left out are that run's"},
    {"reset", kList, "A,B", "", kTraining, "options of that run to leave behind, such as freeze or rope-scaling"},
    {"restart-schedule", kFlag, "", "false", kTraining, "warm the rate up and let it fall over this run's own steps, and not over those of all phases"},
    {"skip-steps", kInteger, "N", "0", kTraining, "first pass over the batches of N steps; the step's number does not move", 0, 1e6},
});
// clang-format on

int64_t read_tokens(const std::string& text, double least, const std::string& where) {
  return parse_value({"", kInteger, "", "", 0, "", least, kMostTokens}, text, where);
}

std::vector<OrderSettings::Point> read_batch_tokens(const Options& options) {
  const std::optional<std::string> ramp = options.find<std::string>("batch-ramp");
  const std::optional<double> most = options.find<double>("batch-tokens");
  require<UsageError>(most || !ramp, "--batch-ramp needs --batch-tokens, to which it grows.");
  if (!most) return {};
  options.warn_unused({"batch-size"}, "--batch-tokens");
  if (!ramp) return {{0, {*most}}};
  const std::vector<std::string> parts = split(*ramp, ':');
  require<UsageError>(parts.size() == 2, "--batch-ramp is \"", *ramp,
                      "\", but must be the tokens of the first step and ", "those of the whole ramp, as in 4096:1e8.");
  const auto first = static_cast<double>(read_tokens(parts[0], 1, "the first step of --batch-ramp"));
  // An earlier phase may have left a ramp that has long ended.
  require<UsageError>(first <= *most || !(options.flagged("batch-ramp") || options.in_recipe("batch-ramp")),
                      "--batch-ramp begins with ", parts[0], " tokens, which is more than --batch-tokens.");
  return {{0, {std::min(first, *most)}}, {read_tokens(parts[1], 1, "the length of --batch-ramp"), {*most}}};
}

OrderSettings::Point read_mixture(const std::string& text, size_t datasets) {
  constexpr Option kWeight{"", kNumber, "", "", 0, ""};
  constexpr Option kWeights{"", kList, "", "", 0, ""};
  const std::string where = concat("--token-weights ", text);
  const size_t colon = text.find(':');
  OrderSettings::Point point{
      colon == std::string::npos ? 0 : read_tokens(text.substr(0, colon), 0, "the count of " + where), {}};
  double sum = 0;
  for (const std::string weight : parse_value(kWeights, text.substr(colon + 1), where)) {
    sum += point.values.emplace_back(parse_value(kWeight, weight, "a weight of " + where));
  }
  require<UsageError>(point.values.size() == datasets, where, " has ", counted(std::ssize(point.values), "weight"),
                      " for ", counted(static_cast<int64_t>(datasets), "dataset"),
                      ". Give one for each --dataset, with commas between them.");
  require<UsageError>(sum > 0, where, " needs a weight above 0.");
  for (double& weight : point.values) weight /= sum;
  return point;
}

std::vector<OrderSettings::Point> read_token_weights(const Options& options, const DataSettings& data) {
  std::vector<std::string> texts =
      options.find<std::vector<std::string>>("token-weights").value_or(std::vector<std::string>());
  require<UsageError>(texts.empty() || data.weights.empty(),
                      "--token-weights and --dataset-weights contradict each other. Choose one.");
  // A recipe's list of plain numbers is one mixture.
  const auto is_one_number = [](const std::string& text) { return text.find_first_of(":,") == std::string::npos; };
  if (!texts.empty() && std::ranges::all_of(texts, is_one_number)) texts = {join(texts, ",")};
  std::vector<OrderSettings::Point> points;
  for (const std::string& text : texts) {
    OrderSettings::Point point = read_mixture(text, data.sources.size());
    require<UsageError>(points.empty() || point.tokens > points.back().tokens, "--token-weights ", text,
                        " must begin with a count of tokens above that of the mixture before it, as in 2e9:1,3.");
    points.push_back(std::move(point));
  }
  return points;
}

}  // namespace

constinit const Section kBatchesSection{"Batches", true, kBatches};
constinit const Section kLengthSection{"Length of the run", false, kLength};
constinit const Section kPhasesSection{"Phases", true, kPhases};

OrderSettings order_settings(const Options& options, const JobSettings& job) {
  for (const char* name : {"batch-tokens", "max-tokens", "token-weights"}) {
    require<UsageError>(
        job.data.example != Example::kPrompt || !options.given(name), "--", name,
        " counts the tokens of the data, and this --objective draws most of its own. Count prompts and steps instead.");
  }
  require<UsageError>(
      job.data.example != Example::kVerdict || !options.given("batch-tokens"),
      "--objective kto needs several samples in each step, which --batch-tokens does not promise. Use --batch-size.");
  if (!options.given("continue-from")) options.warn_unused({"reset", "restart-schedule"}, "no --continue-from");
  return {.batch_size = options.get<int64_t>("batch-size"),
          .batch_tokens = read_batch_tokens(options),
          .token_weights = read_token_weights(options, job.data),
          .max_steps = options.find<int64_t>("max-steps"),
          .max_tokens = options.find<int64_t>("max-tokens"),
          .epochs = options.get<double>("epochs"),
          .seed = options.get<bool>("shuffle") ? std::optional(options.get<uint64_t>("seed")) : std::nullopt};
}

}  // namespace gloam::cli
