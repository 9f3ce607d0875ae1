// The model families. Each is one function, which reads a config and assembles a decoder from the shared blocks.
#pragma once

#include <array>

#include "model/decoder.h"

namespace gloam {

// `index_pattern` has a letter for each layer, or is empty for a family without indexers.
using Assemble = Decoder(const Scope& root, const Config& config, const std::string& index_pattern);

Assemble assemble_deepseek_v3;
Assemble assemble_deepseek_v32;
Assemble assemble_glm4_moe;
Assemble assemble_glm5_next;
Assemble assemble_glm_moe_dsa;
Assemble assemble_granitemoehybrid;
Assemble assemble_kimi_k25;
Assemble assemble_llama;
Assemble assemble_qwen2;
Assemble assemble_qwen3;
Assemble assemble_qwen3_moe;

Decoder assemble_qwen3_5(const Scope& root, const Config& config, bool has_experts, bool has_vision);
template <bool kExperts, bool kVision>
Decoder assemble_qwen3_5(const Scope& root, const Config& config, const std::string& /*index_pattern*/) {
  return assemble_qwen3_5(root, config, kExperts, kVision);
}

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
    Family{"glm4_moe", assemble_glm4_moe, Indexers::kNone},
    Family{"deepseek_v32", assemble_deepseek_v32, Indexers::kInEveryLayer},
    Family{"deepseek_v3", assemble_deepseek_v3, Indexers::kNone},
    Family{"kimi_k2", assemble_deepseek_v3, Indexers::kNone},
    Family{"kimi_k25", assemble_kimi_k25, Indexers::kNone},
    Family{"qwen2", assemble_qwen2, Indexers::kNone},
    Family{"qwen3", assemble_qwen3, Indexers::kNone},
    Family{"qwen3_moe", assemble_qwen3_moe, Indexers::kNone},
    Family{"qwen3_5", assemble_qwen3_5<false, true>, Indexers::kNone},
    Family{"qwen3_5_text", assemble_qwen3_5<false, false>, Indexers::kNone},
    Family{"qwen3_5_moe", assemble_qwen3_5<true, true>, Indexers::kNone},
    Family{"qwen3_5_moe_text", assemble_qwen3_5<true, false>, Indexers::kNone},
    Family{"granitemoehybrid", assemble_granitemoehybrid, Indexers::kNone},
    Family{"llama", assemble_llama, Indexers::kNone},
};

}  // namespace gloam
