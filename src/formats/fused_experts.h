// Adapters that PEFT puts on transformers' stacked expert parameters, by way of `target_parameters`.
#pragma once

#include "formats/peft.h"

namespace gloam {

// For a routed expert's projection: the module that holds the layer's experts, "….mlp.experts".
std::optional<std::string> bank_of(const std::string& module);

// The stacked parameter that transformers keeps a routed expert's projection in, such as "….experts.gate_up_proj".
std::optional<std::string> stacked_parameter(const std::string& module);

// Whether any of an adapter's tensors is a factor of one routed expert.
bool has_single_experts(const MappedTensors& tensors);

// Removes the pairs of zeros that stand in for a routed expert with no adapter: see formats/adapter_form.h.
void drop_padding(MappedTensors& tensors);

// The tensors, with each pair of stacked factors replaced by views of it under the per-expert names. An expert's
// gate_proj and up_proj get the same A. `hidden` is the model's width, and `where` starts error messages.
MappedTensors split_fused_experts(MappedTensors tensors, const LoraConfig& config, int64_t hidden,
                                  const std::string& where);

}  // namespace gloam
