#include "formats/config.h"

#include <algorithm>

namespace gloam {
namespace {

// Layers and experts are declared one by one before any tensor is read, so their numbers must be small.
int64_t largest_value_of(const std::string& key) {
  if (key == "num_hidden_layers" || key == "num_nextn_predict_layers") return 1024;
  if (key == "n_routed_experts" || key == "num_local_experts" || key == "num_experts") return 2048;
  return Config::kLargestSize;
}

}  // namespace

const Json& Config::value(const std::string& key) const {
  static const Json kAbsent;
  const auto found = values_.find(key);
  return found == values_.end() ? kAbsent : *found;
}

void Config::check_kind(bool matches, const std::string& key, const std::string& kind) const {
  check(has(key), key, " is missing. It must be ", kind, ".");
  check(matches, key, " is ", excerpt(value(key)), ", but must be ", kind, ".");
}

int64_t Config::integer(const std::string& key, int64_t least, std::optional<int64_t> fallback) const {
  if (fallback && !has(key)) {
    check(*fallback >= least, key, " is missing, and the other keys would make it ", *fallback, ".");
    return *fallback;
  }
  const Json& found = value(key);
  const int64_t most = largest_value_of(key);
  check_kind(found.is_number_integer() && found.get<double>() >= static_cast<double>(least) &&
                 found.get<double>() <= static_cast<double>(most),
             key, concat("a whole number from ", least, " to ", most));
  return found.get<int64_t>();
}

double Config::number(const std::string& key, std::optional<double> fallback) const {
  if (fallback && !has(key)) return *fallback;
  check_kind(value(key).is_number() && value(key).get<double>() >= 0, key, "a number that is not negative");
  return value(key).get<double>();
}

bool Config::flag(const std::string& key, bool fallback) const {
  if (!has(key)) return fallback;
  check_kind(value(key).is_boolean(), key, "true or false");
  return value(key).get<bool>();
}

std::string Config::text(const std::string& key, const std::optional<std::string>& fallback) const {
  if (fallback && !has(key)) return *fallback;
  check_kind(value(key).is_string(), key, "a string");
  return value(key).get<std::string>();
}

std::vector<std::string> Config::texts(const std::string& key) const {
  const Json& list = value(key);
  check_kind(list.is_array() && std::ranges::all_of(list, &Json::is_string), key, "a list of strings");
  return list.get<std::vector<std::string>>();
}

Config Config::section(const std::string& key) const {
  check_kind(value(key).is_object(), key, "an object");
  return {value(key), concat(where_, ": ", key)};
}

Config Config::with_defaults(const Json& defaults) const {
  Config completed = *this;
  for (const auto& item : defaults.items()) {
    if (!has(item.key())) completed.values_[item.key()] = item.value();
  }
  return completed;
}

void Config::expect(const std::string& key, const Json& implemented) const {
  check(!has(key) || value(key) == implemented, key, " is ", excerpt(value(key)), ", and gloam implements only ",
        excerpt(implemented), ".");
}

}  // namespace gloam
