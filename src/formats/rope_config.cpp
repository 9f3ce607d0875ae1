#include "formats/rope_config.h"

#include <algorithm>
#include <array>

#include "formats/checkpoint.h"

namespace gloam {
namespace {

constexpr const char* kContext = "max_position_embeddings";
constexpr const char* kOriginal = "original_max_position_embeddings";
constexpr const char* kTheta = "rope_theta";
constexpr const char* kAdaptersFile = "rope.json";
constexpr int64_t kAdaptersFormat = 1;
constexpr double kLongestContext = 0x1p31 - 1;

constexpr auto kScalingKeys = std::to_array<std::string_view>(
    {"rope_type", "type", "factor", kOriginal, "attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim",
     "truncate", "low_freq_factor", "high_freq_factor"});

bool is_scaling_key(std::string_view key) { return std::ranges::count(kScalingKeys, key) > 0; }

Json& text_part(Json& config) { return config.contains("text_config") ? config["text_config"] : config; }

// transformers prefers the old spelling, unless that is empty.
const char* section_key(const Config& text) {
  return text.value("rope_scaling").empty() && text.has("rope_parameters") ? "rope_parameters" : "rope_scaling";
}

Config section_of(const Config& text) {
  return text.has(section_key(text)) ? text.section(section_key(text)) : Config(Json::object(), text.where());
}

std::string type_of(const Config& section) { return section.text("rope_type", section.text("type", "default")); }

bool has_original(const Config& section) { return type_of(section) == "yarn" || type_of(section) == "llama3"; }

// The context before any scaling.
int64_t unscaled_context(const Config& text) {
  const Config section = section_of(text);
  const double context = text.number(kContext);
  if (type_of(section) == "linear") return static_cast<int64_t>(context / section.number("factor"));
  return static_cast<int64_t>(text.number(kOriginal, section.number(kOriginal, context)));
}

void check_scaling(const Config& scaling) {
  const std::vector<std::string> known(kScalingKeys.begin(), kScalingKeys.end());
  for (const auto& item : scaling.values().items()) {
    require<UsageError>(is_scaling_key(item.key()) || item.key() == kTheta, "--rope-scaling has the key ", item.key(),
                        ", which no scaling reads.", suggestion(item.key(), known));
  }
  require<UsageError>(scaling.has("rope_type") || scaling.has("type"),
                      "--rope-scaling needs a rope_type, as in rope_type=yarn,factor=4.");
  require<UsageError>(
      type_of(scaling) == "default" || (scaling.value("factor").is_number() && scaling.value("factor") >= 1),
      "--rope-scaling needs a factor of 1 or more.");
}

void replace_scaling(Json& values, const Config& text, const Config& scaling) {
  check_scaling(scaling);
  const int64_t original = scaling.size(kOriginal, unscaled_context(text));
  Json section = Json::object();
  const Config before = section_of(text);
  for (const auto& item : before.values().items()) {
    if (!is_scaling_key(item.key())) section[item.key()] = item.value();
  }
  section.update(scaling.values());
  section["rope_type"] = type_of(scaling);
  if (section.contains("factor")) section["factor"] = scaling.number("factor");  // transformers wants a float
  if (has_original(scaling)) section[kOriginal] = original;
  values[section_key(text)] = section;
  if (text.has("rope_parameters")) values["rope_parameters"] = section;
  values.erase(kOriginal);
  const double scaled = std::min(static_cast<double>(original) * scaling.number("factor", 1), kLongestContext);
  if (scaled > text.number(kContext)) values[kContext] = static_cast<int64_t>(scaled);
}

void replace_theta(Json& values, double theta) {
  const bool has_parameters = values.contains("rope_parameters") && values["rope_parameters"].is_object();
  if (has_parameters) values["rope_parameters"][kTheta] = theta;
  if (values.contains("rope_scaling") && values["rope_scaling"].contains(kTheta)) {
    values["rope_scaling"][kTheta] = theta;
  }
  if (values.contains(kTheta) || !has_parameters) values[kTheta] = theta;
}

}  // namespace

Config with_rope(const Config& file_config, const RopeChange& change) {
  if (change.empty()) return file_config;
  Json values = file_config.values();
  std::optional<double> theta = change.theta;
  if (!change.scaling.is_null()) {
    const Config scaling(change.scaling, "--rope-scaling");
    replace_scaling(text_part(values), text_config(file_config), scaling);
    if (!theta && scaling.has(kTheta)) theta = scaling.number(kTheta);
  }
  if (theta) replace_theta(text_part(values), *theta);
  return {values, file_config.where()};
}

void extend_context(Json& file_config, int64_t length) {
  const Config text = text_config({file_config, "the saved config"});
  if (!text.has(kContext) || text.value(kContext) >= length) return;
  Json& values = text_part(file_config);
  // transformers would otherwise derive these two from the context.
  if (const Config section = section_of(text); has_original(section)) {
    const int64_t original = unscaled_context(text);
    values[section_key(text)][kOriginal] = original;
    values[section_key(text)]["factor"] =
        section.number("factor", text.number(kContext) / static_cast<double>(original));
  }
  values[kContext] = length;
}

RopeChange read_adapters_rope(const fs::path& adapter) {
  if (!fs::exists(adapter / kAdaptersFile)) return {};
  const Config file = Config::read(adapter / kAdaptersFile);
  file.check(file.size("format_version") <= kAdaptersFormat, "it has format ", file.size("format_version"),
             ", and this gloam reads up to ", kAdaptersFormat, ". Upgrade gloam.");
  return {file.has(kTheta) ? std::optional(file.number(kTheta)) : std::nullopt,
          file.has("rope_scaling") ? file.section("rope_scaling").values() : Json()};
}

void write_adapters_rope(const fs::path& adapter, const RopeChange& change) {
  write_json(adapter / kAdaptersFile, {{"format_version", kAdaptersFormat},
                                       {kTheta, change.theta ? Json(*change.theta) : Json()},
                                       {"rope_scaling", change.scaling}});
}

}  // namespace gloam
