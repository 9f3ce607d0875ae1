#include "formats/peft.h"

#include <cmath>
#include <regex>
#include <set>

#include "formats/fused_experts.h"

namespace gloam {
namespace {

// Keys that are read below, or that say nothing about what the stored factors compute. Any other key must be switched
// off, so that a feature of a later PEFT is refused too.
const std::set<std::string> kUnderstoodKeys = {"peft_type",       "task_type",          "r",
                                               "lora_alpha",      "lora_dropout",       "use_rslora",
                                               "rank_pattern",    "alpha_pattern",      "bias",
                                               "target_modules",  "exclude_modules",    "layers_to_transform",
                                               "layers_pattern",  "init_lora_weights",  "base_model_name_or_path",
                                               "revision",        "inference_mode",     "peft_version",
                                               "auto_mapping",    "megatron_core",      "qalora_group_size",
                                               "eva_config",      "runtime_config",     "lora_dtype",
                                               "lorap_lr_ratio",  "lorap_emb_lr",       "target_parameters",
                                               "modules_to_save", "ensure_weight_tying"};

// Other initialisations, such as PiSSA, also change the base weights when PEFT loads the adapter.
const std::set<std::string> kPlainInitialisations = {"gaussian", "eva", "orthogonal"};

bool is_switched_off(const Json& value) { return value.empty() || value == false; }

bool matches_whole(const std::string& text, const std::string& pattern, const Config& config) {
  constexpr size_t kLongestPattern = 4096;  // std::regex recurses for each character
  config.check(pattern.size() <= kLongestPattern, "a pattern has more than ", grouped_digits(kLongestPattern),
               " characters, which is the limit. List the modules instead.");
  static std::map<std::string, std::regex> compiled;
  try {
    // Backtracking can take exponential time. This matcher of libstdc++ does none, and refuses back-references.
    compiled.try_emplace(pattern, pattern, std::regex::ECMAScript | std::regex_constants::__polynomial);
    return std::regex_match(text, compiled.at(pattern));
  } catch (const std::regex_error& error) {
    config.check(false, "gloam cannot read the pattern ", pattern, " (", error.what(), "). List the modules instead.");
  }
  return false;
}

Json as_list(const Json& value) { return value.is_array() || value.is_null() ? value : Json::array({value}); }

}  // namespace

std::string factor_name(const std::string& module, char factor) {
  return concat(kPeftPrefix, module, ".lora_", factor, ".weight");
}

bool matches_target(const std::string& module, const std::string& target) {
  return module.ends_with(target) &&
         (module.size() == target.size() || module[module.size() - target.size() - 1] == '.');
}

LoraConfig::LoraConfig(Config config) : config_(std::move(config)) {
  config_.expect("peft_type", "LORA");
  config_.expect("task_type", "CAUSAL_LM");
  config_.expect("bias", "none");
  config_.check(config_.has("target_modules") || config_.has("target_parameters"), "target_modules is missing.");
  for (const std::string key : {"target_modules", "exclude_modules", "target_parameters", "modules_to_save"}) {
    const bool may_be_pattern = key.ends_with("_modules");
    if (!config_.has(key) || (config_.value(key).is_string() && may_be_pattern)) continue;
    const std::vector<std::string> names = config_.texts(key);
    lists_[key].insert(names.begin(), names.end());
  }
  for (const std::string& name : lists_["target_parameters"]) {
    config_.check(matches_target(name, "gate_up_proj") || matches_target(name, "down_proj"), "target_parameters has ",
                  name, ". gloam implements it only for the experts' gate_up_proj and down_proj.");
  }
  const Json& initialisation = config_.value("init_lora_weights");
  config_.check(!initialisation.is_string() || kPlainInitialisations.contains(initialisation.get<std::string>()),
                "init_lora_weights is ", excerpt(initialisation),
                ", which changes the base weights. Convert the adapter to plain LoRA with PEFT first.");
  for (const auto& item : config_.values().items()) {
    config_.check(kUnderstoodKeys.contains(item.key()) || is_switched_off(item.value()), item.key(), " is ",
                  excerpt(item.value()), ", which gloam does not implement. It reads plain LoRA adapters.");
  }
}

LoraConfig LoraConfig::create(int64_t rank, double alpha, const std::vector<std::string>& modules,
                              const std::string& base_model) {
  // Targets are full paths: given a short name such as up_proj, PEFT would look at the routed experts too.
  const Json values{{"peft_type", "LORA"},
                    {"task_type", "CAUSAL_LM"},
                    {"base_model_name_or_path", base_model},
                    {"r", rank},
                    {"lora_alpha", alpha == std::floor(alpha) ? Json(std::llround(alpha)) : Json(alpha)},
                    {"lora_dropout", 0.0},
                    {"bias", "none"},
                    {"target_modules", modules}};
  return LoraConfig(Config(values, "the new adapter"));
}

bool LoraConfig::matches(const std::string& key, const std::string& module) const {
  const Json& value = config_.value(key);
  if (value.is_string()) return matches_whole(module, value.get<std::string>(), config_);
  const auto list = lists_.find(key);
  if (list == lists_.end()) return false;
  for (size_t start = 0; !list->second.contains(module.substr(start));) {
    start = module.find('.', start) + 1;
    if (start == 0) return false;
  }
  return true;
}

bool LoraConfig::in_chosen_layers(const std::string& module) const {
  const Json layers = as_list(config_.value("layers_to_transform"));
  if (layers.empty()) return true;
  Json containers = as_list(config_.value("layers_pattern"));
  if (containers.empty() || containers.front().empty()) containers = Json::array({"layers"});
  return std::ranges::any_of(containers, [&](const Json& container) {
    config_.check(container.is_string(), "layers_pattern must be a pattern or a list of them.");
    return std::ranges::any_of(layers, [&](const Json& layer) {
      return matches_whole(module, concat(".*\\.", container.get<std::string>(), "\\.", layer.dump(), "\\..*"),
                           config_);
    });
  });
}

bool LoraConfig::lists(const std::string& module) const {
  const auto list = lists_.find("target_modules");
  return list != lists_.end() && list->second.contains(module);
}

bool LoraConfig::targets_stacked(const std::string& module) const {
  const std::optional<std::string> parameter = stacked_parameter(module);
  return parameter && matches("target_parameters", *parameter);
}

bool LoraConfig::targets(const std::string& module, bool in_all_linear) const {
  if (targets_stacked(module)) return true;
  const bool named =
      config_.value("target_modules") == "all-linear" ? in_all_linear : matches("target_modules", module);
  const auto saves_whole = [&](const Json& name) {
    return concat(".", module, ".").find(concat(".", name.get<std::string>(), ".")) != std::string::npos;
  };
  return named && !matches("exclude_modules", module) && in_chosen_layers(module) &&
         std::ranges::none_of(config_.value("modules_to_save"), saves_whole);
}

std::optional<std::string> LoraConfig::pattern_for(const std::string& key, const std::string& module) const {
  if (config_.value(key).empty()) return std::nullopt;
  const std::string name = targets_stacked(module) ? stacked_parameter(module).value_or(module) : module;
  const Config patterns = config_.section(key);
  for (const auto& item : patterns.values().items()) {
    if (matches_whole(name, concat("(.*\\.)?(", item.key(), ")"), config_)) return item.key();
  }
  return std::nullopt;
}

int64_t LoraConfig::rank(const std::string& module) const {
  const auto pattern = pattern_for("rank_pattern", module);
  return pattern ? config_.section("rank_pattern").size(*pattern) : config_.size("r", 8);
}

double LoraConfig::alpha(const std::string& module) const {
  const auto pattern = pattern_for("alpha_pattern", module);
  return pattern ? config_.section("alpha_pattern").number(*pattern) : config_.number("lora_alpha", 8);
}

double LoraConfig::scale(const std::string& module) const {
  const auto r = static_cast<double>(rank(module));
  return alpha(module) / (config_.flag("use_rslora", false) ? std::sqrt(r) : r);
}

LoraConfig LoraConfig::for_saving(const std::vector<std::string>& modules, const std::string& base_model) const {
  Json values = config_.values();
  values["lora_dropout"] = 0.0;
  values["target_modules"] = modules;
  values["base_model_name_or_path"] = base_model;
  for (const char* key : {"exclude_modules", "layers_to_transform", "layers_pattern", "target_parameters"}) {
    values.erase(key);
  }
  // What applied to a stacked parameter now applies to each expert. The first pattern that matches counts.
  const bool has_patterns = !config_.value("rank_pattern").empty() || !config_.value("alpha_pattern").empty();
  Json ranks = Json::object();
  Json alphas = Json::object();
  for (const std::string& module : modules) {
    const size_t first_expert = module.find(".experts.0.");
    if (!has_patterns || first_expert == std::string::npos || !targets_stacked(module)) continue;
    const std::string pattern = concat(module.substr(0, first_expert), R"(.experts.\d+.)", split(module, '.').back());
    ranks[pattern] = rank(module);
    alphas[pattern] = alpha(module);
  }
  for (auto [key, patterns] : {std::pair("rank_pattern", ranks), std::pair("alpha_pattern", alphas)}) {
    if (patterns.empty()) continue;
    if (!config_.value(key).empty()) patterns.update(config_.section(key).values());
    values[key] = patterns;
  }
  return LoraConfig(Config(values, config_.where()));
}

LoraConfig LoraConfig::read(const fs::path& folder) {
  require(fs::exists(folder / kAdapterConfigFile), folder.string(), " has no ", kAdapterConfigFile, ".",
          fs::exists(folder / "final" / kAdapterConfigFile) ? concat(" Did you mean ", (folder / "final").string(), "?")
                                                            : " --adapter wants a PEFT adapter folder.");
  return LoraConfig(Config::read(folder / kAdapterConfigFile));
}

PeftAdapter PeftAdapter::read(const fs::path& folder, const Config& model) {
  LoraConfig config = LoraConfig::read(folder);
  MappedTensors factors =
      split_fused_experts(read_tensor_files(folder, kAdapterStem), config, model.size("hidden_size"), folder.string());
  return {std::move(config), Weights(std::move(factors), folder.string())};
}

}  // namespace gloam
