// Adapters that PEFT puts on transformers' stacked expert parameters, by way of `target_parameters`.
#pragma once

#include "formats/peft.h"

namespace gloam {

// The stacked parameter that transformers keeps a routed expert's projection in, such as "….experts.gate_up_proj".
std::optional<std::string> stacked_parameter(const std::string& module);

// The tensors, with each pair of stacked factors replaced by views of it under the per-expert names. An expert's
// gate_proj and up_proj get the same A. `hidden` is the model's width, and `where` starts error messages.
MappedTensors split_fused_experts(MappedTensors tensors, const LoraConfig& config, int64_t hidden,
                                  const std::string& where);

}  // namespace gloam
