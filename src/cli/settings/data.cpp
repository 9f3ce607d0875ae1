// How rows become samples.
#include <thread>

#include "base/printable.h"
#include "cli/settings/long_runs.h"
#include "cli/values.h"

namespace gloam::cli {
namespace {

using enum Kind;

constexpr unsigned kReadingRows = kReadingData | kGenerate;
constexpr int64_t kMostDefaultProcesses = 16;  // one process reads the rows, and cannot feed many more

// clang-format off
constexpr auto kData = std::to_array<Option>({
    {"dataset", kRepeated, "SOURCE", "", kGenerate, "instead of --prompt, answer each row, or write its last answer anew, as JSON Lines"},
    {"limit", kInteger, "N", "", kGenerate, "only its first N rows", 1},
    {"max-rows", kInteger, "N", "", kReadingRows, "use only the first N rows of each --dataset", 1},
    {"system", kText, "TEXT", "", kReadingData | kEngine, "the system message of every conversation that has none of its own"},
    {"columns", kPairs, "OLD=NEW,...", "", kReadingRows | kEngine, "rename the rows' keys; OLD= leaves one out"},
    {"bad-rows", kChoice, "error|skip", "error", kReadingRows, "what happens to a row of text that cannot be used; skipped ones are counted aloud"},
    {"dataset-weights", kList, "X,Y", "", kTraining, "each --dataset's share of the samples drawn (default: by their sizes)"},
    {"eval-share", kNumber, "X", "0", kTraining | kPrepare | kEval | kGenerate, "hold out this share of the rows: train evaluates on them, and eval and generate use only them", 0, 1 - 1e-12},
    {"hold-out-tails", kFlag, "", "true", kTraining | kPrepare | kEval, "where a dataset has too few rows for --eval-share to take one, take that share from the end of each long text"},
    {"max-length", kInteger, "N", "", kReadingData, "the most tokens in a sample (default: the model's context, and 4096 in a text's window)", 1},
    {"max-length", kInteger, "N", "", kEngine, "refuse a longer sample (default: the model's context)", 1},
    {"overlong", kChoice, "truncate|drop|error", "", kReadingData, "what happens to longer samples (default: a text is cut into windows, and any other is an error)"},
    {"text-windows", kFlag, "", "", kReadingData, "cut a longer text into windows, and lose none of it (default: on, unless --overlong or --logprobs is given)"},
    {"chat-template", kText, "FILE", "", kReadingRows | kEngine | kChat, "a Jinja template to use instead of the model's"},
    {"template-args", kPairs, "NAME=VALUE,...", "", kReadingRows | kEngine | kChat, "variables for the template, such as enable_thinking=false"},
    {"loss-on", kChoice, "all-turns|last-round|last-turn", "all-turns", kReadingData | kEngine, "which of the assistant's turns carry loss, where a message has no switch of its own"},
    {"earlier-reasoning", kChoice, "split|template|keep|mask", "split", kReadingRows | kEngine, "what to do with turns whose reasoning the chat template drops"},
    {"spelled-markers", kChoice, "text|token|error", "text", kReadingRows | kEngine | kChat, "what becomes of a role marker, such as <|user|>, that a message spells"},
});
// clang-format on

std::string read_template(const fs::path& file) {
  require<UsageError>(fs::is_regular_file(file), "--chat-template ", file.string(), " is not a file.");
  std::string text = utf8_text(read_file(file)).value_or("");
  require<UsageError>(text.find('{') != std::string::npos, "--chat-template ", file.string(),
                      " must be a Jinja template in UTF-8 that goes through `messages`.");
  return text;
}

std::vector<double> read_weights(const Options& options, size_t datasets) {
  const auto texts = options.find<std::vector<std::string>>("dataset-weights");
  if (!texts) return {};
  require<UsageError>(texts->size() == datasets, "--dataset-weights has ", counted(std::ssize(*texts), "weight"),
                      " for ", counted(static_cast<int64_t>(datasets), "dataset"), ". Give one for each --dataset.");
  constexpr Option kWeight{"", kNumber, "", "", 0, "", 1e-9};
  std::vector<double> weights;
  weights.reserve(datasets);
  for (const std::string& text : *texts) weights.push_back(parse_value(kWeight, text, "one of --dataset-weights"));
  return weights;
}

Overlong read_overlong(const Options& options) {
  return options.choose<Overlong>(
      "overlong", {{"truncate", Overlong::kTruncate}, {"drop", Overlong::kDrop}, {"error", Overlong::kError}});
}

}  // namespace

constinit const Section kDataSection{"Data", true, kData};

Json text_options(const Options& options) {
  Json values = Json::object();
  for (const char* name :
       {"columns", "bad-rows", "template-args", "loss-on", "earlier-reasoning", "spelled-markers", "system"}) {
    if (const auto value = options.find<Json>(name)) values[name] = *value;
  }
  if (values.contains("columns")) {
    for (Json& name : values["columns"]) name = name.is_string() ? name : Json(name.is_null() ? "" : to_line(name));
  }
  for (const std::string& reward :
       options.find<std::vector<std::string>>("reward").value_or(std::vector<std::string>())) {
    const bool is_shipped = reward.find(':') == std::string::npos;
    if (is_shipped && options.find<std::string>("objective") == "grpo") values["reward"].push_back(reward);
  }
  if (const auto file = options.find<std::string>("chat-template")) values["chat-template"] = read_template(*file);
  return values;
}

// NAME=SOURCE, or a source that is named for its file.
std::vector<NamedSource> eval_sets(const Options& options) {
  std::vector<NamedSource> sets;
  const auto texts = options.find<std::vector<std::string>>("eval-dataset").value_or(std::vector<std::string>());
  for (const std::string& text : texts) {
    const size_t equals = text.find('=');
    const bool named = equals != std::string::npos && equals > 0 && equals < text.find('/') && !fs::exists(text);
    const fs::path source = named ? text.substr(equals + 1) : text;
    const std::string file = (source.has_filename() ? source : source.parent_path()).filename();
    const std::string name = named ? text.substr(0, equals) : file.substr(0, file.find('.', 1));
    require<UsageError>(std::ranges::count(sets, name, &NamedSource::name) == 0 && name != "held-out",
                        "--eval-dataset: the name ", name, " is taken. Give another, as in NAME=", source.string(),
                        ".");
    sets.push_back({name, source});
  }
  return sets;
}

DataUse data_use(const Options& options) {
  if (options.command() != kEval && options.command() != kGenerate) return DataUse::kTraining;
  return options.given("eval-dataset") ? DataUse::kValidation : DataUse::kMeasuring;  // see cli/run_result.h
}

DataSettings data_settings(const Options& options) {
  const bool does_without = options.command() == kPlan && !options.given("dataset");
  const auto sources = does_without ? std::vector<std::string>() : options.get<std::vector<std::string>>("dataset");
  const int64_t cores = std::clamp<int64_t>(std::thread::hardware_concurrency(), 1, kMostDefaultProcesses);
  const auto max_length = options.find<int64_t>("max-length");
  const bool has_overlong = options.find<std::string>("overlong").has_value();
  // Windows would part a row's log-probabilities into several lines, and take their context away.
  const bool windows_by_default = !has_overlong && !options.given("logprobs") && max_length != 1;
  const DataSettings settings{.sources = {sources.begin(), sources.end()},
                              .use = data_use(options),
                              .example = example_of(options),
                              .weights = read_weights(options, sources.size()),
                              .max_length = max_length,
                              .overlong = has_overlong ? read_overlong(options) : Overlong::kError,
                              .text_windows = options.find<bool>("text-windows").value_or(windows_by_default),
                              .text_options = text_options(options),
                              .processes = options.find<int64_t>("data-processes").value_or(cores),
                              .held_out_share = options.find<double>("eval-share").value_or(0),
                              .holds_out_tails = options.find<bool>("hold-out-tails").value_or(false),
                              .wants_held_out = options.command() == kEval,
                              .eval_sets = eval_sets(options),
                              .rope = model_settings(options).rope,
                              .max_rows = options.find<int64_t>("max-rows")};
  require<UsageError>(settings.example != Example::kPrompt || settings.overlong != Overlong::kTruncate,
                      "--overlong truncate would cut off the end of a prompt, where it asks for the answer. Use "
                      "--overlong drop.");
  require<UsageError>(!settings.text_windows || max_length != 1, "--text-windows needs a --max-length above 1.");
  return settings;
}

}  // namespace gloam::cli
