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
void add_stored_adapter(Model& model, const PeftAdapter& adapter, bool trainable);

// Refuses a stored adapter whose result NoRA would change: one with a B that has moved, beside an A that is not
// normalised. No change of B can make up for that of A's columns.
void require_unit_columns(const Model& model, const PeftAdapter& adapter);

// The paths of the modules that have an adapter.
std::vector<std::string> adapted_modules(const Model& model);

}  // namespace gloam
