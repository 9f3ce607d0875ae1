// What transformers takes for the keys that a config leaves out.
#pragma once

#include "formats/config.h"

namespace gloam {

// The model type, or the one whose architecture it has: Kimi K2 is DeepSeek-V3.
std::string architecture_name(const std::string& model_type);

// `text` is the language model's config. It is returned as it is if the model type is unknown.
Config with_transformers_defaults(const Config& text, const std::string& model_type);

// Under any of the names that transformers takes for it. 0 for a config that has none.
int64_t routed_experts(const Config& text);

}  // namespace gloam
