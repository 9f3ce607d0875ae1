#include "cli/foreign/job_file.h"

#include <algorithm>
#include <map>
#include <regex>

#include "base/error.h"
#include "base/printable.h"
#include "cli/recipe_file.h"

namespace gloam::cli::foreign {
namespace {

using Words = std::vector<std::string>;
using Variables = std::map<std::string, std::string>;

// Only as deep as a translation looks: aliases can make a small file stand for a vast tree.
// NOLINTNEXTLINE(misc-no-recursion): `depth` bounds it
Json from_yaml(const YAML::Node& node, int depth) {
  if (node.IsScalar()) {
    std::string text = node.Scalar();
    const bool is_number = node.Tag() == "?" && text.find_first_not_of("0123456789_") == std::string::npos;
    if (is_number) std::erase(text, '_');  // 500_000
    return text;
  }
  if (node.IsNull()) return nullptr;
  if (depth == 0) return "...";
  Json value = node.IsMap() ? Json::object() : Json::array();
  for (const auto& item : node) {
    if (node.IsMap()) {
      value[item.first.Scalar()] = from_yaml(item.second, depth - 1);
    } else {
      value.push_back(from_yaml(item, depth - 1));
    }
  }
  return value;
}

constexpr std::string_view kWordEnds = " \t\n;&|>";

// Takes the word that `rest` begins with, without its quotes and escapes. A $(command) stays whole.
std::string take_word(std::string_view& rest) {
  std::string word;
  char closer = 0;
  for (; !rest.empty() && (closer != 0 || kWordEnds.find(rest[0]) == std::string_view::npos); rest.remove_prefix(1)) {
    const char letter = rest[0];
    if (letter == '\\' && closer != '\'' && rest.size() > 1) {
      rest.remove_prefix(1);
      if (rest[0] != '\n') word += rest[0];
    } else if (closer != 0) {
      if (letter != closer || closer == ')') word += letter;
      if (letter == closer) closer = 0;
    } else if (letter == '"' || letter == '\'') {
      closer = letter;
    } else {
      if (letter == '(' && word.ends_with('$')) closer = ')';
      word += letter;
    }
  }
  return word;
}

// Splits a script as a shell would, as far as quotes, comments and continued lines go. Nothing is run or expanded.
std::vector<Words> commands_of(std::string_view rest) {
  std::vector<Words> commands(1);
  while (!rest.empty()) {
    if (rest.starts_with("\\\n")) {
      rest.remove_prefix(2);
    } else if (rest[0] == '#') {
      rest.remove_prefix(std::min(rest.find('\n'), rest.size()));
    } else if (kWordEnds.find(rest[0]) == std::string_view::npos) {
      commands.back().push_back(take_word(rest));
    } else {
      if (rest[0] != ' ' && rest[0] != '\t') commands.emplace_back();
      rest.remove_prefix(1);
    }
  }
  return commands;
}

// A word that is one variable, which the script has set.
std::string with_value(const std::string& word, const Variables& variables) {
  if (!word.starts_with('$')) return word;
  const bool braced = word.starts_with("${") && word.ends_with('}');
  const auto found = variables.find(braced ? word.substr(2, word.size() - 3) : word.substr(1));
  return found != variables.end() ? found->second : word;
}

Json options_of(std::span<const std::string> words, const fs::path& file) {
  Json options = Json::object();
  for (auto word = words.begin(); word != words.end();) {
    require(word->starts_with("--"), file.string(), ": its command takes its options from ", *word,
            ". Translate that file.");
    const size_t equals = word->find('=');
    std::string name = word->substr(2, equals - 2);
    std::ranges::replace(name, '-', '_');
    Json values = Json::array();
    if (equals != std::string::npos) values.push_back(word->substr(equals + 1));
    for (++word; word != words.end() && !word->starts_with("--"); ++word) values.push_back(*word);
    if (values.empty()) values.push_back("true");
    options[name] = values.size() == 1 ? values[0] : values;
  }
  return options;
}

// The options after --config come from that file, and the command's own win over them.
Json with_config(Json options, const fs::path& file) {
  const Json config = options.value("config", Json());
  if (!config.is_string()) return options;
  const fs::path path = config.get<std::string>();
  require(fs::is_regular_file(path), file.string(), ": its command takes options from ", path.string(),
          ", which is not there. Run `gloam translate` in the folder where the job would start.");
  Json merged = from_yaml(load_recipe(path), 3);
  options.erase("config");
  merged.update(options);
  return merged;
}

// The trainer and its command, if `words` begin with a launcher or with one of the scripts that TRL ships.
std::optional<Job> launched_by(std::span<const std::string> words) {
  static const std::map<std::string, std::pair<Trainer, Words>> kLaunchers = {
      {"swift", {Trainer::kSwift, {"sft", "pt", "rlhf"}}},
      {"axolotl", {Trainer::kAxolotl, {"train"}}},
      {"llamafactory-cli", {Trainer::kLlamaFactory, {"train"}}},
      {"trl", {Trainer::kTrl, {"sft", "dpo", "kto", "grpo", "orpo", "rloo", "reward"}}}};
  const fs::path script = words[1];
  const fs::path folder = script.parent_path().parent_path().filename() / script.parent_path().filename();
  const bool is_shipped = script.extension() == ".py" && (folder == "trl/scripts" || folder == "examples/scripts") &&
                          words.size() > 2 && words[2].starts_with("--");
  const auto found = kLaunchers.find(is_shipped ? "trl" : words[0]);
  const std::string command = is_shipped ? script.stem().string() : words[1];
  if (found == kLaunchers.end() || std::ranges::count(found->second.second, command) == 0) return std::nullopt;
  return Job{found->second.first, command};
}

std::optional<Job> job_of(std::span<const std::string> words, const fs::path& file) {
  for (; words.size() >= 2; words = words.subspan(1)) {
    std::optional<Job> job = launched_by(words);
    if (!job) continue;
    job->options = with_config(options_of(words.subspan(2), file), file);
    return job;
  }
  return std::nullopt;
}

Job read_script(const fs::path& file) {
  std::optional<std::string> text = utf8_text(read_recipe_bytes(file));
  require(text.has_value(), file.string(), " is not UTF-8 text. Save it as that.");
  std::string script = std::move(text).value_or("");
  std::erase(script, '\r');
  Variables variables;
  std::string program;  // the last Python file that the script names
  for (Words& words : commands_of(script)) {
    for (std::string& word : words) {
      const size_t equals = word.find('=');
      if (equals != std::string::npos && !word.starts_with('-')) {
        variables[word.substr(0, equals)] = with_value(word.substr(equals + 1), variables);
      }
      word = with_value(word, variables);
      if (word.ends_with(".py")) program = word;
    }
    std::optional<Job> job = job_of(words, file);
    if (!job) continue;
    static const std::regex kCount("[1-9][0-9]{0,3}");
    const std::string& nodes = variables.try_emplace("NNODES", "1").first->second;
    const std::string& on_node = variables["NPROC_PER_NODE"];
    if (nodes.size() + on_node.size() < 9 && std::regex_match(nodes, kCount) && std::regex_match(on_node, kCount)) {
      job->devices = std::stoll(nodes) * std::stoll(on_node);
    }
    return *job;
  }
  require(program.empty(), file.string(), " runs ", program, ", and gloam cannot tell what that code does. If it only ",
          "hands its options to a trainer of TRL, write `trl sft`, `trl dpo`, `trl kto` or `trl grpo` in its place.");
  fail(file.string(), " has no command that gloam can translate: swift sft, pt or rlhf; llamafactory-cli train; or ",
       "trl sft, dpo, kto or grpo. The name of a recipe must end in .yaml, .yml or .json.");
}

}  // namespace

Job read_job(const fs::path& file) {
  require<UsageError>(fs::exists(file) && !fs::is_directory(file), file.string(), " is not a file.");
  if (!is_named_as_recipe(file) && file.extension() != ".json") return read_script(file);
  Job job{.trainer = Trainer::kSwift, .options = from_yaml(load_recipe(file), 3)};
  const auto has = [&](const char* name) { return job.options.contains(name); };
  if (has("base_model")) {
    job.trainer = Trainer::kAxolotl;
  } else if (has("model_name_or_path")) {
    const bool is_factory = has("stage") || has("finetuning_type") || has("cutoff_len") || has("template");
    job.trainer = is_factory ? Trainer::kLlamaFactory : Trainer::kTrl;
  } else {
    require(has("model"), file.string(), " is no recipe of ms-swift, LLaMA-Factory, Axolotl or TRL: it has none of ",
            "the keys model, model_name_or_path and base_model.");
  }
  return job;
}

}  // namespace gloam::cli::foreign
