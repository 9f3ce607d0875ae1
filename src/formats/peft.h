// LoRA adapters as PEFT stores them.
#pragma once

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

  static LoraConfig create(int64_t rank, double alpha, const std::vector<std::string>& modules,
                           const std::string& base_model);

  const Config& config() const { return config_; }
  double dropout() const { return config_.number("lora_dropout", 0); }

  // Whether the config asks for an adapter on `module`, given whether "all-linear" would.
  bool targets(const std::string& module, bool in_all_linear) const;
  int64_t rank(const std::string& module) const;
  double scale(const std::string& module) const;

 private:
  bool matches(const std::string& key, const std::string& module) const;
  bool in_chosen_layers(const std::string& module) const;
  // The entry of rank_pattern or alpha_pattern that applies to the module, if any.
  std::optional<std::string> pattern_for(const std::string& key, const std::string& module) const;

  Config config_;
};

struct PeftAdapter {
  LoraConfig config;
  Weights factors;

  static PeftAdapter read(const fs::path& folder);
};

}  // namespace gloam
