// The form in which gloam saves an adapter, so that PEFT, vLLM and SGLang all read it.
//
// The servers want factors for each routed expert under its own name. PEFT takes those too, and stacks them as it
// loads: gate_proj and up_proj become one pair of twice the rank. It must be told of the stacks, and not of their
// members, and a layer's stacks must be whole. So an expert's projection with no adapter gets factors of zeros.
#pragma once

#include "formats/peft.h"

namespace gloam {

// What all members of a stacked parameter have in common.
struct StackForm {
  int64_t rank;
  double scale;

  bool operator==(const StackForm&) const = default;
};

// Both stacked parameters of each layer in which one of `modules` is a routed expert's, by their paths. Refuses members
// of one stack that differ.
std::map<std::string, StackForm> expert_stacks(const LoraConfig& config, const std::vector<std::string>& modules);

// The content of adapter_config.json, for an adapter on `modules` of a model of this type.
Json saved_config(const LoraConfig& config, const std::vector<std::string>& modules, const std::string& model_type);

// Whether PEFT reads a factor for each routed expert, as gloam saves them.
inline bool peft_reads_single_experts(const std::string& model_type) {
  return model_type != "granitemoehybrid" && model_type != "qwen3_5_moe";
}

}  // namespace gloam
