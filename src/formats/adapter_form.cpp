#include "formats/adapter_form.h"

#include <cmath>

#include "formats/fused_experts.h"

namespace gloam {
namespace {

using Stacks = std::map<std::string, StackForm>;

constexpr std::array kPatternKeys = {"rank_pattern", "alpha_pattern"};

std::string parent_of(const std::string& path) { return path.substr(0, path.rfind('.')); }

// Without the entries that none of the modules uses, which PEFT would warn of.
Json patterns_in_use(const LoraConfig& config, const char* key, const std::vector<std::string>& modules) {
  Json patterns = Json::object();
  if (config.config().value(key).empty()) return patterns;
  std::set<std::optional<std::string>> used;
  for (const std::string& module : modules) used.insert(config.pattern_for(key, module));
  for (const auto& item : config.config().value(key).items()) {
    if (used.contains(item.key())) patterns[item.key()] = item.value();
  }
  return patterns;
}

// Puts each stack's rank and alpha, as PEFT has them, before the other patterns, since the first that matches counts.
// Layers that agree share an entry.
void add_stack_patterns(Json& values, const Stacks& stacks, bool rslora) {
  Json ranks = Json::object();
  Json alphas = Json::object();
  for (const auto& [ending, parts] : {std::pair("experts.gate_up_proj", 2), std::pair("experts.down_proj", 1)}) {
    Stacks alike = stacks;
    std::erase_if(alike, [&](const auto& stack) { return !stack.first.ends_with(ending); });
    const StackForm first = alike.begin()->second;
    if (std::ranges::all_of(alike, [&](const auto& stack) { return stack.second == first; })) alike = {{ending, first}};
    for (const auto& [pattern, form] : alike) {
      const int64_t rank = parts * form.rank;
      ranks[pattern] = rank;
      alphas[pattern] = form.scale * (rslora ? std::sqrt(rank) : static_cast<double>(rank));
    }
  }
  for (auto [key, patterns] : {std::pair("rank_pattern", ranks), std::pair("alpha_pattern", alphas)}) {
    const Json others = values.value(key, Json::object());
    for (const auto& item : others.items()) patterns.emplace(item.key(), Json(item.value()));
    values[key] = patterns;
  }
}

// From "….experts.gate_proj" and its like in target_modules, PEFT works out the stacks, with twice r and lora_alpha
// for gate_up_proj. SGLang too reads those names. Where that is wrong, or for a model type whose configs PEFT does not
// convert, the stacks are spelled out as well.
void add_stacks(Json& values, const Stacks& stacks, const Config& config, bool peft_converts) {
  // PEFT warns of a list of modules of which it finds none.
  const bool lists_them = peft_converts || !values["target_modules"].empty();
  for (const auto& [path, form] : stacks) {
    if (!lists_them || !path.ends_with(".down_proj")) continue;
    for (const char* name : {".gate_proj", ".up_proj", ".down_proj"}) {
      values["target_modules"].push_back(parent_of(path) + name);
    }
  }
  const bool rslora = config.flag("use_rslora", false);
  const bool has_patterns =
      std::ranges::any_of(kPatternKeys, [&](const char* key) { return !config.value(key).empty(); });
  if (peft_converts && !rslora && !has_patterns) return;
  for (const auto& [path, form] : stacks) values["target_parameters"].push_back(path);
  add_stack_patterns(values, stacks, rslora);
}

}  // namespace

Stacks expert_stacks(const LoraConfig& config, const std::vector<std::string>& modules) {
  Stacks stacks;
  for (const std::string& module : modules) {
    const std::optional<std::string> path = stacked_parameter(module);
    if (!path) continue;
    const StackForm form{config.rank(module), config.scale(module)};
    config.config().check(stacks.emplace(*path, form).first->second == form, "its patterns give ", module,
                          " another rank or alpha than the rest of ", *path,
                          ", so PEFT could not load what gloam would save. Merge it with `gloam export`, and train a "
                          "new adapter on the result.");
  }
  for (const auto& [path, form] : Stacks(stacks)) {
    for (const char* name : {".gate_up_proj", ".down_proj"}) stacks.emplace(parent_of(path) + name, form);
  }
  return stacks;
}

Json saved_config(const LoraConfig& config, const std::vector<std::string>& modules, const std::string& model_type) {
  // Kimi K2 comes with code of its own, in which each expert is a module.
  const bool stacked = !model_type.starts_with("kimi_k2") || !config.config().value("target_parameters").empty();
  std::vector<std::string> single = modules;
  std::erase_if(single, [&](const std::string& module) { return stacked && bank_of(module).has_value(); });

  Json values = config.config().values();
  for (const char* key : {"peft_version", "target_parameters"}) values.erase(key);
  values["target_modules"] = Json::array();
  for (const std::string& module : single) {
    if (is_router(module)) {
      values["target_parameters"].push_back(module + ".weight");
    } else {
      // Kimi K2.5's own code has this prefix, and transformers another. PEFT converts the tensors' names, but not
      // these.
      constexpr std::string_view kPrefix = "language_model.model.";
      values["target_modules"].push_back(module.starts_with(kPrefix) ? module.substr(kPrefix.size()) : module);
    }
  }
  for (const char* key : kPatternKeys) {
    if (values.contains(key)) values[key] = patterns_in_use(config, key, single);
  }
  if (single.size() < modules.size()) {
    const bool peft_converts = model_type != "glm5_next" && !model_type.starts_with("qwen3_5");
    add_stacks(values, expert_stacks(config, modules), config.config(), peft_converts);
  }
  return values;
}

}  // namespace gloam
