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

// "MODULE.weight", as a checkpoint has it. That differs for KDA's forget gate, which only transformers makes a module.
std::string base_weight_name(const std::string& module);

// Whether `module` is `target` or ends with a dot and `target`, which is how PEFT reads a list of targets.
bool matches_target(const std::string& module, const std::string& target);

// For a regular expression of `config`, which an error names.
bool matches_whole(const std::string& text, const std::string& pattern, const Config& config);

// In transformers a router is no linear layer, so PEFT adapts its weight by way of target_parameters.
inline bool is_router(const std::string& module) { return matches_target(module, "mlp.gate"); }

// An adapter_config.json. Each of its keys is honoured or refused.
class LoraConfig {
 public:
  explicit LoraConfig(Config config);

  static LoraConfig read(const fs::path& folder);
  struct Numbers {
    int64_t rank;
    double alpha;
    double dropout = 0;
    bool rank_stabilised = false;
  };
  static LoraConfig create(const Numbers& numbers, const std::vector<std::string>& modules,
                           const std::string& base_model);

  const Config& config() const { return config_; }
  double dropout() const { return config_.number("lora_dropout", 0); }

  // Whether the config asks for an adapter on `module`, given whether "all-linear" would.
  bool targets(const std::string& module, bool in_all_linear) const;
  // Whether target_modules has its full path, or for a routed expert's projection that path without the number.
  bool lists(const std::string& module) const;
  // Whether it asks for one by way of target_parameters: see formats/fused_experts.h.
  bool targets_stacked(const std::string& module) const;
  bool targets_router(const std::string& module) const;
  // Whether modules_to_save names this module or tensor, or a module around it.
  bool saves_whole(const std::string& path) const;
  const std::vector<std::string>& whole_modules() const { return whole_modules_; }

  int64_t rank(const std::string& module) const;
  double scale(const std::string& module) const;
  // The entry of rank_pattern or alpha_pattern that applies to the module, if any.
  std::optional<std::string> pattern_for(const std::string& key, const std::string& module) const;

  // With what only the adapter's tensors can tell.
  LoraConfig beside(const MappedTensors& tensors) const;
  // Whether each routed expert has factors of its own in the file.
  bool one_by_one() const { return one_by_one_; }
  // The adapter's copies of the embedding and the head, which go with it when it is saved again.
  const MappedTensors& tables() const { return tables_; }

  // The config under which gloam trains this adapter on: with this dropout, and with its modules listed one by one.
  // formats/adapter_form.h makes the file of that.
  LoraConfig for_saving(const std::vector<std::string>& modules, const std::string& base_model, double dropout) const;

 private:
  bool matches(const std::string& key, const std::string& module) const;
  bool in_chosen_layers(const std::string& module) const;
  int64_t rank_in_peft(const std::string& module) const;

  Config config_;
  std::map<std::string, std::unordered_set<std::string>> lists_;  // of modules or parameters, by their keys
  std::vector<std::string> whole_modules_;
  bool one_by_one_;
  MappedTensors tables_;
};

// An adapter's copies of the embedding and the head, by the names of those in the model.
MappedTensors read_tables(const fs::path& folder);

struct PeftAdapter {
  LoraConfig config;
  Weights factors;

  // `model` is the config of the language model that it is for.
  static PeftAdapter read(const fs::path& folder, const Config& model);

  // Every module that has factors, whether gloam runs it or not. Both of its factors are in `factors`, under
  // factor_name, and the tensor that they change is base_weight_name(module).
  std::vector<std::string> modules() const;
};

}  // namespace gloam
