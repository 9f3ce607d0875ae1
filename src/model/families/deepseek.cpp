// DeepSeek-V3, whose architecture Kimi K2 shares, and V3.2, which adds an indexer to every layer.
#include "model/families/families.h"
#include "model/families/latent_experts.h"

namespace gloam {

Config with_deepseek_defaults(const Config& config) {
  return config.with_defaults({{"rms_norm_eps", 1e-6}, {"n_group", 8}, {"topk_group", 4}});
}

Decoder assemble_deepseek_v3(const Scope& root, const Config& config, const std::string& index_pattern) {
  return assemble_latent_experts(root, with_deepseek_defaults(config), index_pattern);
}

// Its attention turns interleaved pairs, but its indexer pairs each channel with one in the other half.
Decoder assemble_deepseek_v32(const Scope& root, const Config& config, const std::string& index_pattern) {
  config.expect("rope_interleave", true);
  config.expect("indexer_rope_interleave", false);
  return assemble_latent_experts(root, with_deepseek_defaults(config), index_pattern,
                                 {.pairing = ops::Pairing::kHalves});
}

}  // namespace gloam
