// Which adapters vLLM applies, when it is given one beside its base and not merged into it.
#pragma once

#include "model/model.h"

namespace gloam {

// Why vLLM would not apply an adapter on this module. Nothing if it would.
std::optional<std::string_view> why_vllm_ignores(const Model& model, const Projection& projection);

// Warns about each kind of the model's adapters that vLLM would not apply.
void warn_about_serving(const Model& model);

}  // namespace gloam
