// The model families. Each is one function, which reads a config and assembles a decoder from the shared blocks.
#pragma once

#include <array>

#include "model/decoder.h"

namespace gloam {

// `index_pattern` has a letter for each layer, or is empty for a family without indexers.
using Assemble = Decoder(const Scope& root, const Config& config, const std::string& index_pattern);

Assemble assemble_glm_moe_dsa;
Assemble assemble_llama;

struct Family {
  std::string_view model_type;
  Assemble* assemble;
  bool has_indexers;
};

inline constexpr std::array kFamilies = {
    Family{"glm_moe_dsa", assemble_glm_moe_dsa, true},
    Family{"llama", assemble_llama, false},
};

}  // namespace gloam
