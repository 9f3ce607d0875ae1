// The model families. Each is one function, which reads a config and assembles a decoder from the shared blocks.
#pragma once

#include <array>

#include "model/decoder.h"

namespace gloam {

// `index_pattern` has a letter for each layer, or is empty for a family without indexers.
using Assemble = Decoder(const Scope& root, const Config& config, const std::string& index_pattern);

Assemble assemble_deepseek_v3;
Assemble assemble_deepseek_v32;
Assemble assemble_glm5_next;
Assemble assemble_glm_moe_dsa;
Assemble assemble_granitemoehybrid;
Assemble assemble_llama;

// Whether a family's layers have indexers, and whether its loaders know how to share their selections.
enum class Indexers : uint8_t { kNone, kInEveryLayer, kByPattern };

struct Family {
  std::string_view model_type;
  Assemble* assemble;
  Indexers indexers;
};

inline constexpr std::array kFamilies = {
    Family{"glm_moe_dsa", assemble_glm_moe_dsa, Indexers::kByPattern},
    Family{"glm5_next", assemble_glm5_next, Indexers::kByPattern},
    Family{"glm4_moe_lite", assemble_deepseek_v3, Indexers::kNone},
    Family{"deepseek_v32", assemble_deepseek_v32, Indexers::kInEveryLayer},
    Family{"deepseek_v3", assemble_deepseek_v3, Indexers::kNone},
    Family{"kimi_k2", assemble_deepseek_v3, Indexers::kNone},
    Family{"granitemoehybrid", assemble_granitemoehybrid, Indexers::kNone},
    Family{"llama", assemble_llama, Indexers::kNone},
};

}  // namespace gloam
