#include "cli/values.h"

#include <glob.h>

#include <algorithm>
#include <charconv>
#include <cmath>
#include <map>
#include <regex>

#include "base/error.h"

namespace gloam::cli {
namespace {

std::string trimmed(const std::string& text) {
  const size_t first = text.find_first_not_of(' ');
  return first == std::string::npos ? "" : text.substr(first, text.find_last_not_of(' ') + 1 - first);
}

// The number that `text` starts with, or NaN, and the text after it.
std::pair<double, std::string> leading_number(const std::string& text) {
  double number = NAN;
  const char* end = std::from_chars(text.data(), text.data() + text.size(), number).ptr;
  return {number, end};
}

// The field writes a context of 32,768 tokens as 32k, and a budget of 2e9 tokens as 2B.
std::pair<double, std::string> leading_count(const Option& option, const std::string& text) {
  constexpr auto kLengths =
      std::to_array<std::string_view>({"max-length", "max-new-tokens", "micro-batch-tokens", "batch-tokens"});
  const auto [number, rest] = leading_number(text);
  const size_t power = rest.size() == 1 ? std::string_view("kmbt").find(lower_case(rest)) : std::string_view::npos;
  if (power == std::string_view::npos) return {number, rest};
  const double thousand = std::ranges::count(kLengths, option.name) > 0 ? 1024 : 1000;
  return {std::round(number * std::pow(thousand, power + 1)), ""};
}

Json parse_number(const Option& option, const std::string& text, const std::string& where) {
  const bool whole = option.kind == Kind::kInteger;
  const auto [number, rest] = whole ? leading_count(option, text) : leading_number(text);
  const bool in_range = option.least <= number && number <= option.most;
  require<UsageError>(rest.empty() && in_range && (!whole || number == std::floor(number)), where, " is \"", text,
                      "\", but must be a ", whole ? "whole " : "", "number from ", option.least, " to ",
                      option.most < 1 ? "below 1" : concat(option.most), ".");
  return whole ? Json(static_cast<int64_t>(number)) : Json(number);
}

Json parse_bytes(const std::string& text, const std::string& where) {
  static const std::map<std::string, double> kUnits = {
      {"", 1},      {"b", 1},        {"kb", 1e3},     {"mb", 1e6},     {"gb", 1e9},
      {"tb", 1e12}, {"kib", 0x1p10}, {"mib", 0x1p20}, {"gib", 0x1p30}, {"tib", 0x1p40}};
  const auto [number, rest] = leading_number(text);
  const auto unit = kUnits.find(lower_case(trimmed(rest)));
  const double bytes = unit == kUnits.end() ? 0 : number * unit->second;
  require<UsageError>(1 <= bytes && bytes < 1e18, where, " is \"", text,
                      "\", but must be a size such as 500MB or 5GB.");
  return static_cast<int64_t>(bytes);
}

// Slurm reads 10:00 as minutes and seconds, and others as hours and minutes, so a clock time needs all three parts.
Json parse_duration(const std::string& text, const std::string& where) {
  static const std::map<std::string, double> kUnits = {{"s", 1}, {"m", 60}, {"min", 60}, {"h", 3600}, {"d", 86400}};
  static const std::regex kClock(R"((?:(\d{1,4})-)?(\d{1,6}):(\d\d):(\d\d))");
  const auto [number, rest] = leading_number(text);
  const auto unit = kUnits.find(lower_case(trimmed(rest)));
  double seconds = unit == kUnits.end() ? 0 : number * unit->second;
  if (std::smatch parts; std::regex_match(text, parts, kClock)) {
    const auto part = [&](int index) { return parts[index].matched ? std::stod(parts[index]) : 0; };
    seconds = ((part(1) * 24 + part(2)) * 60 + part(3)) * 60 + part(4);
  }
  require<UsageError>(0 < seconds && seconds < kLargestValue, where, " is \"", text,
                      "\", but must be a time such as 45s, 90m, 23h, 2d or 23:30:00.");
  return seconds;
}

Json parse_pairs(const std::string& text, const std::string& where) {
  if (text.starts_with('{')) {
    try {
      return parse_object(text, where);
    } catch (const Error& error) {
      fail<UsageError>(error.what());
    }
  }
  Json pairs = Json::object();
  for (const std::string& pair : split(text, ',')) {
    const size_t equals = pair.find('=');
    const std::string name = trimmed(pair.substr(0, equals));
    require<UsageError>(equals != std::string::npos && !name.empty(), where, " has \"", pair,
                        "\", but must be NAME=VALUE pairs with commas between them, or a JSON object.");
    require<UsageError>(!pairs.contains(name), where, " sets ", name, " twice.");
    const std::string value = trimmed(pair.substr(equals + 1));
    refuse_ambiguous(value, concat(where, ": ", name));
    const bool is_quoted = value.size() > 1 && value.find_first_of("\"'") == 0 && value.back() == value.front();
    pairs[name] = is_quoted ? Json(value.substr(1, value.size() - 2)) : parse_scalar(value);
  }
  return pairs;
}

// A file that really has such a name is no mistake.
void refuse_variable(const std::string& path, const std::string& where) {
  static const std::regex kVariable(R"(\$\{?[A-Za-z_])");
  std::smatch found;
  if (!std::regex_search(path, found, kVariable)) return;
  require<UsageError>(fs::exists(path.substr(0, path.find('/', found.position()))), where, " is ", path,
                      ", but only a shell replaces variables. Write the path out, or start it with ~.");
}

// ~ and ~USER, which no shell has replaced in a recipe or in --flag=~/path.
std::string with_home(const std::string& path, const std::string& where) {
  const std::string first = path.substr(0, path.find('/'));
  if (!first.starts_with('~') || (first == path && first != "~")) return path;
  glob_t found{};
  // NOLINTNEXTLINE(concurrency-mt-unsafe): nothing changes the environment or the locale
  const bool is_known = glob(first.c_str(), GLOB_TILDE_CHECK, nullptr, &found) == 0;
  const std::string home = is_known ? found.gl_pathv[0] : "";
  globfree(&found);
  require<UsageError>(is_known, where, " starts with ", first, ", which is nobody's home folder. For a folder of that ",
                      "name, write ./", path, ".");
  return home + path.substr(first.size());
}

// An option's placeholder says whether it takes a path, and whether NAME= may come before that.
std::string parse_text(const Option& option, const std::string& text, const std::string& where) {
  const auto takes = [&](std::string_view word) { return option.placeholder.find(word) != std::string_view::npos; };
  if (!std::ranges::any_of(std::array{"FILE", "FOLDER", "SOURCE"}, takes)) return text;
  const size_t start = takes("NAME=") && text.find('=') < text.find('/') ? text.find('=') + 1 : 0;
  const std::string path = with_home(text.substr(start), where);
  refuse_variable(path, where);
  return text.substr(0, start) + path;
}

}  // namespace

std::string lower_case(std::string text) {
  std::ranges::transform(text, text.begin(), [](unsigned char letter) { return std::tolower(letter); });
  return text;
}

void refuse_ambiguous(const std::string& text, const std::string& where) {
  static const std::map<std::string, const char*> kMeanings = {{"yes", "true"}, {"y", "true"},  {"on", "true"},
                                                               {"no", "false"}, {"n", "false"}, {"off", "false"}};
  const auto meaning = kMeanings.find(lower_case(text));
  if (meaning == kMeanings.end() && text != "None") return;
  fail<UsageError>(where, " is ", text, ", which may be meant as a text or not. Write ",
                   meaning == kMeanings.end() ? "null" : meaning->second, ", or for the text \"", text,
                   "\" with its quotes.");
}

Json parse_scalar(const std::string& text) {
  if (const std::string word = lower_case(text); word == "true" || word == "false") return word == "true";
  const Json value = Json::parse(text, nullptr, /*allow_exceptions=*/false);
  return value.is_number() || value.is_null() ? value : Json(text);
}

std::optional<bool> parse_truth(std::string text) {
  text = lower_case(text);
  if (text == "true" || text == "yes" || text == "on") return true;
  if (text == "false" || text == "no" || text == "off") return false;
  return std::nullopt;
}

Json parse_value(const Option& option, const std::string& text, const std::string& where) {
  require<UsageError>(!text.empty(), where, " is empty, but needs a value.");
  switch (option.kind) {
    case Kind::kFlag: {
      const std::optional<bool> truth = parse_truth(text);
      require<UsageError>(truth.has_value(), where, " is \"", text, "\", but must be true or false.");
      return truth.value_or(false);
    }
    case Kind::kChoice: {
      const std::vector<std::string> choices = split(option.placeholder, '|');
      static const std::map<std::string, std::string> kSpeltOut = {{"bf16", "bfloat16"}, {"fp32", "float32"}};
      std::string choice = lower_case(text);
      if (kSpeltOut.contains(choice)) choice = kSpeltOut.at(choice);
      require<UsageError>(std::ranges::count(choices, choice) > 0, where, " is \"", text, "\", but must be ",
                          choices.size() > 1 ? "one of " : "", join(choices), ".");
      return choice;
    }
    case Kind::kList: {
      std::vector<std::string> items = split(text, ',');
      std::ranges::transform(items, items.begin(), trimmed);
      require<UsageError>(std::ranges::count(items, "") == 0, where, " is \"", text, "\", which has an empty name.");
      return items;
    }
    case Kind::kPairs: return parse_pairs(text, where);
    case Kind::kInteger:
    case Kind::kNumber: return parse_number(option, text, where);
    case Kind::kBytes: return parse_bytes(text, where);
    case Kind::kDuration: return parse_duration(text, where);
    case Kind::kText:
    case Kind::kRepeated: break;
  }
  return parse_text(option, text, where);
}

}  // namespace gloam::cli
