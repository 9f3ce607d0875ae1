// Putting LoRA adapters on a model's projections.
#pragma once

#include "formats/peft.h"
#include "model/model.h"

namespace gloam {

// The modules that --target-modules means. A name matches as in PEFT, but only the word "experts" or a name with
// "experts." in it reaches the routed experts. "vllm" is the part of "all-linear" that vLLM applies.
// A target that matches nothing is an error.
std::vector<std::string> resolve_targets(const Model& model, const std::vector<std::string>& targets);

// Declares the trainable factors that a config asks for, and gives them no values.
void declare_adapter(Model& model, const LoraConfig& config);

// Adds a trainable adapter that changes nothing yet.
void add_fresh_adapter(Model& model, const LoraConfig& config, uint64_t seed);

// Adds a stored adapter. Its config and its tensors must name the same modules.
void add_stored_adapter(Model& model, const PeftAdapter& adapter, const Weights& base, bool trainable);

// The paths of the modules that have an adapter.
std::vector<std::string> adapted_modules(const Model& model);

}  // namespace gloam
