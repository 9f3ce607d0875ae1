// LoRA adapters as PEFT stores them.
#pragma once

#include <unordered_set>

#include "formats/checkpoint.h"

namespace gloam {

inline constexpr const char* kAdapterConfigFile = "adapter_config.json";
inline constexpr const char* kAdapterStem = "adapter_model";
inline constexpr std::string_view kPeftPrefix = "base_model.model.";

// "base_model.model.MODULE.lora_A.weight"
std::string factor_name(const std::string& module, char factor);

// Whether `module` is `target` or ends with a dot and `target`, which is how PEFT reads a list of targets.
bool matches_target(const std::string& module, const std::string& target);

// An adapter_config.json. Each of its keys is honoured or refused.
class LoraConfig {
 public:
  explicit LoraConfig(Config config);

  static LoraConfig read(const fs::path& folder);
  static LoraConfig create(int64_t rank, double alpha, const std::vector<std::string>& modules,
                           const std::string& base_model);

  const Config& config() const { return config_; }
  double dropout() const { return config_.number("lora_dropout", 0); }

  // Whether the config asks for an adapter on `module`, given whether "all-linear" would.
  bool targets(const std::string& module, bool in_all_linear) const;
  // Whether target_modules has its full path.
  bool lists(const std::string& module) const;
  // Whether it asks for one by way of target_parameters: see formats/fused_experts.h.
  bool targets_stacked(const std::string& module) const;
  int64_t rank(const std::string& module) const;
  double scale(const std::string& module) const;

  // The config under which gloam saves this adapter: with no dropout, and with its modules listed one by one.
  LoraConfig for_saving(const std::vector<std::string>& modules, const std::string& base_model) const;

 private:
  bool matches(const std::string& key, const std::string& module) const;
  double alpha(const std::string& module) const;
  bool in_chosen_layers(const std::string& module) const;
  // The entry of rank_pattern or alpha_pattern that applies to the module, if any.
  std::optional<std::string> pattern_for(const std::string& key, const std::string& module) const;

  Config config_;
  std::map<std::string, std::unordered_set<std::string>> lists_;  // of modules or parameters, by their keys
};

struct PeftAdapter {
  LoraConfig config;
  Weights factors;

  // `model` is the config of the language model that it is for.
  static PeftAdapter read(const fs::path& folder, const Config& model);
};

}  // namespace gloam
