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

Json as_list(const Json& value) { return value.is_array() || value.is_null() ? value : Json::array({value}); }

// "model.layers.3.mlp.experts.17.up_proj" without the 17, which is how PEFT wants all experts of a layer listed.
std::string without_expert_number(const std::string& module) {
  const std::optional<std::string> bank = bank_of(module);
  return bank ? *bank + module.substr(module.rfind('.')) : module;
}

// The model's name for a tensor of the adapter that is a copy of the embedding or the head.
std::optional<std::string> table_name(const std::string& name) {
  if (!name.starts_with(kPeftPrefix) || !name.ends_with(".weight") || layer_of(name)) return std::nullopt;
  std::string module = name.substr(kPeftPrefix.size(), name.rfind('.') - kPeftPrefix.size());
  if (module.ends_with(".base_layer")) module.erase(module.rfind('.'));
  return module == "lm_head" || matches_target(module, "embed_tokens") ? std::optional(module + ".weight")
                                                                       : std::nullopt;
}

// With a resized embedding, PEFT also saves the two tensors inside the wrapper of a whole module. One is the module's
// own again, and the other is used only while the adapter is off.
void drop_wrapped_copies(MappedTensors& tensors) {
  std::erase_if(tensors, [](const auto& entry) {
    return entry.first.ends_with(".modules_to_save.weight") || entry.first.ends_with(".original_module.weight");
  });
}

}  // namespace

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

std::string factor_name(const std::string& module, char factor) {
  return concat(kPeftPrefix, module, ".lora_", factor, ".weight");
}

std::string base_weight_name(const std::string& module) {
  std::vector<std::string> parts = split(module, '.');
  std::erase(parts, "forget_gate");
  return join(parts, ".") + ".weight";
}

bool matches_target(const std::string& module, const std::string& target) {
  return module.ends_with(target) &&
         (module.size() == target.size() || module[module.size() - target.size() - 1] == '.');
}

LoraConfig::LoraConfig(Config config)
    : config_(std::move(config)), one_by_one_(!config_.has("peft_version")) {  // PEFT signs its files, and stacks
  config_.expect("peft_type", "LORA");
  config_.expect("task_type", "CAUSAL_LM");
  config_.expect("bias", "none");
  config_.check(config_.has("target_modules") || config_.has("target_parameters"), "target_modules is missing.");
  for (const std::string key : {"target_modules", "exclude_modules", "target_parameters"}) {
    const bool may_be_pattern = key.ends_with("_modules");
    if (!config_.has(key) || (config_.value(key).is_string() && may_be_pattern)) continue;
    const std::vector<std::string> names = config_.texts(key);
    lists_[key].insert(names.begin(), names.end());
  }
  if (config_.has("modules_to_save")) whole_modules_ = config_.texts("modules_to_save");
  for (const std::string& name : lists_["target_parameters"]) {
    const auto ends_name = [&](const char* ending) { return matches_target(name, ending); };
    config_.check(
        std::ranges::any_of(std::array{"gate_up_proj", "down_proj", "gate.weight"}, ends_name),
        "target_parameters has ", name,
        ". gloam implements it only for the experts' gate_up_proj and down_proj, and the routers' gate.weight.");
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

LoraConfig LoraConfig::create(const Numbers& numbers, const std::vector<std::string>& modules,
                              const std::string& base_model) {
  const auto [rank, alpha, dropout, rank_stabilised] = numbers;
  // Targets are full paths: given a short name such as up_proj, PEFT would look at the routed experts too.
  Json values{{"peft_type", "LORA"},
              {"task_type", "CAUSAL_LM"},
              {"base_model_name_or_path", base_model},
              {"r", rank},
              {"lora_alpha", alpha == std::floor(alpha) ? Json(std::llround(alpha)) : Json(alpha)},
              {"lora_dropout", dropout},
              {"bias", "none"},
              {"target_modules", modules}};
  if (rank_stabilised) values["use_rslora"] = true;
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
  return list != lists_.end() &&
         (list->second.contains(module) || list->second.contains(without_expert_number(module)));
}

bool LoraConfig::targets_stacked(const std::string& module) const {
  const std::optional<std::string> parameter = stacked_parameter(module);
  return parameter && matches("target_parameters", *parameter);
}

bool LoraConfig::targets_router(const std::string& module) const {
  return is_router(module) && matches("target_parameters", module + ".weight");
}

bool LoraConfig::saves_whole(const std::string& path) const {
  return std::ranges::any_of(whole_modules_, [&](const std::string& name) {
    return concat(".", path, ".").find(concat(".", name, ".")) != std::string::npos;
  });
}

bool LoraConfig::targets(const std::string& module, bool in_all_linear) const {
  if (targets_stacked(module) || targets_router(module)) return true;
  const bool named =
      config_.value("target_modules") == "all-linear"
          ? in_all_linear
          : matches("target_modules", module) || matches("target_modules", without_expert_number(module));
  return named && !matches("exclude_modules", module) && in_chosen_layers(module) && !saves_whole(module);
}

std::optional<std::string> LoraConfig::pattern_for(const std::string& key, const std::string& module) const {
  if (config_.value(key).empty()) return std::nullopt;
  std::string name = targets_stacked(module) ? stacked_parameter(module).value_or(module) : module;
  if (is_router(module)) name += ".weight";
  const Config patterns = config_.section(key);
  for (const auto& item : patterns.values().items()) {
    if (matches_whole(name, concat("(.*\\.)?(", item.key(), ")"), config_)) return item.key();
  }
  return std::nullopt;
}

int64_t LoraConfig::rank_in_peft(const std::string& module) const {
  const auto pattern = pattern_for("rank_pattern", module);
  return pattern ? config_.section("rank_pattern").size(*pattern) : config_.size("r", 8);
}

// PEFT joins an expert's own factors for gate_proj and up_proj into a pair of twice the rank, which a pattern states.
int64_t LoraConfig::rank(const std::string& module) const {
  const bool joined = one_by_one_ && !module.ends_with(".down_proj") && targets_stacked(module) &&
                      pattern_for("rank_pattern", module).has_value();
  return joined ? ceil_div(rank_in_peft(module), 2) : rank_in_peft(module);
}

double LoraConfig::scale(const std::string& module) const {
  const auto pattern = pattern_for("alpha_pattern", module);
  const double alpha = pattern ? config_.section("alpha_pattern").number(*pattern) : config_.number("lora_alpha", 8);
  const auto r = static_cast<double>(rank_in_peft(module));
  return alpha / (config_.flag("use_rslora", false) ? std::sqrt(r) : r);
}

LoraConfig LoraConfig::beside(const MappedTensors& tensors) const {
  LoraConfig told = *this;
  told.one_by_one_ = has_single_experts(tensors);
  for (const auto& [name, tensor] : tensors) {
    if (table_name(name)) told.tables_.emplace(name, tensor);
    if (!name.starts_with(kPeftPrefix) || name.find(".lora_") != std::string::npos) continue;
    // PEFT 0.18 asks for no dot before a name in modules_to_save, so that "norm" is every norm.
    const std::string path = name.substr(kPeftPrefix.size());
    for (const std::string& ending : whole_modules_) {
      const size_t at = path.find(ending + ".");
      if (at != std::string::npos && !told.saves_whole(path)) {
        told.whole_modules_.push_back(path.substr(0, at + ending.size()));
      }
    }
  }
  return told;
}

LoraConfig LoraConfig::for_saving(const std::vector<std::string>& modules, const std::string& base_model,
                                  double dropout) const {
  Json values = config_.values();
  values["lora_dropout"] = dropout;
  values["target_modules"] = modules;
  values["base_model_name_or_path"] = base_model;
  if (!whole_modules_.empty()) values["modules_to_save"] = whole_modules_;
  for (const char* key : {"exclude_modules", "layers_to_transform", "layers_pattern"}) values.erase(key);
  LoraConfig saved(Config(values, config_.where()));
  saved.one_by_one_ = one_by_one_;
  saved.tables_ = tables_;
  return saved;
}

LoraConfig LoraConfig::read(const fs::path& folder) {
  require(fs::exists(folder / kAdapterConfigFile), folder.string(), " has no ", kAdapterConfigFile, ".",
          fs::exists(folder / "final" / kAdapterConfigFile) ? concat(" Did you mean ", (folder / "final").string(), "?")
                                                            : " --adapter wants a PEFT adapter folder.");
  return LoraConfig(Config::read(folder / kAdapterConfigFile));
}

MappedTensors read_tables(const fs::path& folder) {
  MappedTensors tables;
  for (const auto& [name, tensor] : read_tensor_files(folder, kAdapterStem)) {
    if (const std::optional<std::string> in_model = table_name(name)) tables.emplace(*in_model, tensor);
  }
  return tables;
}

PeftAdapter PeftAdapter::read(const fs::path& folder, const Config& model) {
  const LoraConfig in_file = LoraConfig::read(folder);
  MappedTensors tensors = read_tensor_files(folder, kAdapterStem);
  drop_wrapped_copies(tensors);
  for (const auto& [name, tensor] : tensors) {
    require(name.find(".lora_embedding_") == std::string::npos, folder.string(), " has ", name,
            ", and gloam implements no LoRA on an embedding. Merge the adapter with PEFT first.");
  }
  LoraConfig config = in_file.beside(tensors);
  drop_padding(tensors);
  tensors = split_fused_experts(std::move(tensors), config, model.size("hidden_size"), folder.string());
  return {std::move(config), Weights(std::move(tensors), folder.string())};
}

std::vector<std::string> PeftAdapter::modules() const {
  std::set<std::string> found;
  for (const TensorInfo& tensor : factors.list()) {
    const std::string module = tensor.name.substr(0, tensor.name.rfind(".lora_"));
    if (!module.starts_with(kPeftPrefix)) continue;
    const std::string path = module.substr(kPeftPrefix.size());
    if (tensor.name != factor_name(path, 'A') && tensor.name != factor_name(path, 'B')) continue;
    for (const char factor : {'A', 'B'}) {
      require(factors.find(factor_name(path, factor)) != nullptr, factors.where(), " has ", tensor.name, ", but lacks ",
              factor_name(path, factor), ".");
    }
    found.insert(path);
  }
  return {found.begin(), found.end()};
}

}  // namespace gloam
