#include "cli/options.h"

#include <algorithm>

#include "base/log.h"
#include "cli/foreign/vocabulary.h"
#include "cli/recipe_file.h"
#include "cli/values.h"

namespace gloam::cli {
namespace {

std::string with_hyphens(std::string name) {
  std::ranges::replace(name, '_', '-');
  return name;
}

void store(Json& values, const Option& option, const std::string& text, const std::string& where) {
  Json& value = values[std::string(option.name)];
  if (option.kind == Kind::kRepeated) return value.push_back(parse_value(option, text, where));
  value = parse_value(option, text, where);
}

size_t words_before_flag(std::span<const std::string> words) {
  return std::ranges::find_if(words, [](const std::string& word) { return word.starts_with("--"); }) - words.begin();
}

// Stores the first word, or for an option that takes several, all before the next flag or a recipe. Returns how many.
size_t store_words(Json& values, const Option& option, std::span<const std::string> words, const std::string& where) {
  const bool takes_several = option.kind == Kind::kList || option.name == "dataset" || option.name == "eval-dataset";
  const auto is_other = [](const std::string& word) { return word.starts_with('-') || is_named_as_recipe(word); };
  const std::span own(words.begin(),
                      takes_several ? std::find_if(words.begin() + 1, words.end(), is_other) : words.begin() + 1);
  if (option.kind == Kind::kList) {
    store(values, option, join(own, ","), where);
  } else {
    for (const std::string& word : own) store(values, option, word, where);
  }
  return own.size();
}

// A quoted scalar is a text, whatever it spells.
std::string pairs_as_json(const YAML::Node& mapping, const std::string& where) {
  Json pairs = Json::object();
  for (const auto& pair : mapping) {
    const YAML::Node& value = pair.second;
    require<UsageError>(value.IsScalar() || value.IsNull(), where, ": ", pair.first.Scalar(),
                        " needs one value. For nested values, write the whole option as a quoted JSON object.");
    const Json scalar = value.Tag() == "!" ? Json(value.Scalar()) : parse_scalar(value.Scalar());
    pairs[pair.first.Scalar()] = value.IsNull() ? Json() : scalar;
  }
  return to_line(pairs);
}

// What the same option would be given on the command line, once for each use.
std::vector<std::string> as_flag_values(const Option& option, const YAML::Node& value, const std::string& where) {
  if (value.IsScalar()) return {value.Scalar()};
  if (value.IsMap() && option.kind == Kind::kPairs) return {pairs_as_json(value, where)};
  const bool takes_list = option.kind == Kind::kList || option.kind == Kind::kRepeated;
  require<UsageError>(takes_list && value.IsSequence() && value.size() > 0, where,
                      takes_list ? " needs a value or a list of them." : " needs one value.");
  std::vector<std::string> texts;
  texts.reserve(value.size());
  for (const YAML::Node& item : value) {
    require<UsageError>(item.IsScalar(), where, " needs a list of plain values.");
    texts.push_back(item.Scalar());
  }
  return option.kind == Kind::kList ? std::vector{join(texts, ",")} : texts;
}

}  // namespace

const Option* find_option(const std::string& name, Commands command) {
  for (const Section& section : option_sections()) {
    for (const Option& option : section.options) {
      if (option.name == name && (option.commands & command) != 0) return &option;
    }
  }
  return nullptr;
}

std::vector<std::string> rivals_of(const std::string& name) {
  static const std::vector<std::vector<std::string>> kRivals = {{"max-steps", "max-tokens", "epochs"},
                                                                {"batch-size", "batch-tokens"},
                                                                {"batch-size", "batch-ramp"},
                                                                {"dataset-weights", "token-weights"},
                                                                {"warmup-steps", "warmup-ratio"},
                                                                {"prompt", "dataset"},
                                                                {"resume", "overwrite"}};
  std::vector<std::string> others;
  for (const std::vector<std::string>& group : kRivals) {
    if (std::ranges::count(group, name) > 0) std::ranges::remove_copy(group, std::back_inserter(others), name);
  }
  return others;
}

Json Options::read_flags(const std::vector<std::string>& arguments) {
  Json flags = Json::object();
  std::vector<std::string> unknown;
  for (size_t at = 0; at < arguments.size(); ++at) {
    const std::string& word = arguments[at];
    if (!word.starts_with('-')) {
      require<UsageError>(!file_, "there can be one recipe, but ", file_.value_or(""), " and ", word,
                          " are both given. A value with spaces needs quotes.");
      file_ = word;
      continue;
    }
    const size_t equals = word.find('=');
    const std::string shown = word.substr(0, equals);
    const std::string name = with_hyphens(shown.substr(std::min(shown.find_first_not_of('-'), shown.size())));
    const Option* negated = name.starts_with("no-") ? find_option(name.substr(3), command_) : nullptr;
    if (negated != nullptr && negated->kind == Kind::kFlag && equals == std::string::npos) {
      store(flags, *negated, "false", shown);
      continue;
    }
    const Option* option = find_option(name, command_);
    if (option == nullptr || !word.starts_with("--")) {
      unknown.push_back(option != nullptr ? concat(shown, " needs two dashes: --", name, ".")
                                          : explain_unknown(name, shown));
      at += words_before_flag(std::span(arguments).subspan(at + 1));
      continue;
    }
    const bool has_next = at + 1 < arguments.size() && !arguments[at + 1].starts_with("--");
    if (equals != std::string::npos) {
      store(flags, *option, word.substr(equals + 1), shown);
    } else if (option->kind == Kind::kFlag) {
      store(flags, *option, has_next && parse_truth(arguments[at + 1]).has_value() ? arguments[++at] : "true", shown);
    } else {
      require<UsageError>(has_next, shown, " needs a value: ", shown, " ", option->placeholder);
      at += store_words(flags, *option, std::span(arguments).subspan(at + 1), shown);
    }
  }
  refuse_unknown(unknown);
  return flags;
}

Options::Options(std::string_view command_name, Commands command, const std::vector<std::string>& arguments)
    : command_name_(command_name), command_(command) {
  const Json flags = read_flags(arguments);
  if (file_ && command != kTranslate) read_recipe(*file_);
  for (const auto& flag : flags.items()) {
    flagged_.insert(flag.key());
    if (flag.value() == false) continue;
    for (const std::string& rival : rivals_of(flag.key())) given_.erase(rival);
  }
  given_.update(flags);

  for (const Section& section : option_sections()) {
    for (const Option& option : section.options) {
      if ((option.commands & command_) != 0 && !option.fallback.empty()) {
        store(defaults_, option, std::string(option.fallback), "");
      }
    }
  }
  values_ = defaults_;
  values_.update(given_);
}

void Options::set(const std::string& name, const Json& value) {
  given_.erase(name);
  if (!value.is_null()) given_[name] = value;
  values_ = defaults_;
  values_.update(given_);
}

void Options::extend_recipe(const Json& values) {
  for (const auto& item : values.items()) {
    const std::string& name = item.key();
    if (item.value().is_null() || recipe_.contains(name)) continue;
    recipe_[name] = item.value();
    const bool is_overruled =
        flagged(name) || std::ranges::any_of(rivals_of(name), [&](const std::string& rival) { return flagged(rival); });
    if (find_option(name, command_) != nullptr && !is_overruled) set(name, item.value());
  }
}

Options Options::for_training() const {
  Options training("train", kTrain, {});
  training.extend_recipe(recipe_);
  return training;
}

std::string Options::explain_unknown(const std::string& name, const std::string& shown) const {
  const foreign::Term* term = foreign::find_term(name);
  const bool has_ours = term != nullptr && find_option(std::string(term->ours), command_) != nullptr;
  if (has_ours) return concat(shown, " ", foreign::explain(*term));
  std::vector<std::string> known;
  for (const Section& section : option_sections()) {
    for (const Option& option : section.options) {
      if ((option.commands & command_) != 0) {
        known.push_back(concat("--", option.name));
      } else if (option.name == name || (term != nullptr && option.name == term->ours)) {
        return concat(shown, " has no bearing on `gloam ", command_name_, "`. Leave it out.");
      }
    }
  }
  if (term != nullptr) return concat(shown, " ", foreign::explain(*term));
  return concat(shown, " is not an option of `gloam ", command_name_, "`.", suggestion("--" + name, known));
}

void Options::refuse_unknown(const std::vector<std::string>& explanations) const {
  const bool looks_foreign = explanations.size() > 1 && (command_ & kTraining) != 0;
  require<UsageError>(explanations.empty(), join(explanations, " "),
                      looks_foreign ? " `gloam translate` turns another trainer's recipe or script into gloam's." : "");
}

void Options::read_recipe(const fs::path& file) {
  std::vector<std::string> for_training;
  const YAML::Node document = load_recipe(file);
  const auto name_of = [](const YAML::Node& key) { return with_hyphens(lower_case(key.Scalar())); };
  const auto place_of = [&](const YAML::Node& key) {
    return concat(file.string(), ":", key.Mark().line + 1, ": ", key.Scalar());
  };
  std::vector<std::string> unknown;
  for (const auto& entry : document) {
    const std::string name = name_of(entry.first);
    if (find_option(name, command_) != nullptr || find_option(name, kTrain) != nullptr) continue;
    unknown.push_back(explain_unknown(name, place_of(entry.first)));
  }
  refuse_unknown(unknown);
  for (const auto& entry : document) {
    const std::string name = name_of(entry.first);
    const std::string where = place_of(entry.first);
    const Option* own = find_option(name, command_);
    // A training recipe also says which model and data to preview or evaluate.
    const Option* option = own != nullptr ? own : find_option(name, kTrain);
    require<UsageError>(!recipe_.contains(name), where, " is set twice.");
    for (const std::string& text : as_flag_values(*option, entry.second, where)) store(recipe_, *option, text, where);
    const bool leads_to_result =
        (command_ & (kEval | kAnswering)) != 0 && (name == "output-dir" || name == "eval-dataset");
    if (own != nullptr) {
      given_[name] = recipe_[name];
    } else if (!leads_to_result) {
      for_training.push_back(name);
    }
  }
  if (!for_training.empty()) {
    log::info(file.string(), ": these keys have no bearing on `gloam ", command_name_, "`: ", join(for_training), ".");
  }
}

Json Options::select(bool only_defining) const {
  Json selected = Json::object();
  for (const Section& section : option_sections()) {
    if (only_defining && !section.defines_result) continue;
    for (const Option& option : section.options) {
      if ((option.commands & command_) != 0) {
        selected[concat("--", option.name)] = values_.value(std::string(option.name), Json());
      }
    }
  }
  return selected;
}

// JSON is YAML, so every value is written as JSON.
std::string Options::as_recipe(const Json& instead) const {
  std::string text;
  for (const Section& section : option_sections()) {
    std::string lines;
    for (const Option& option : section.options) {
      if ((option.commands & command_) == 0) continue;
      const std::string name(option.name);
      Json value = instead.value("--" + name, values_.value(name, Json()));
      if (value.is_object()) value = to_line(value);
      if (value.is_number() && option.kind == Kind::kDuration) value = to_line(value) + "s";
      if (!value.is_null() && !unused_.contains(name)) lines += concat(name, ": ", to_line(value), "\n");
    }
    if (!lines.empty()) text += concat(text.empty() ? "" : "\n", "# ", section.title, "\n", lines);
  }
  return text;
}

void Options::warn_unused(std::initializer_list<const char*> names, const char* reason) const {
  for (const char* name : names) {
    unused_.insert(name);
    if (given(name) && (flagged(name) || recipe_.contains(name))) {
      log::warning("--", name, " has no effect with ", reason, ".");
    }
  }
}

}  // namespace gloam::cli
