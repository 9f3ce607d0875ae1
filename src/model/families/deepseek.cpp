// DeepSeek-V3, whose layers Kimi K2 and GLM-4.7-Flash share, and V3.2, which adds an indexer to every layer.
#include "model/families/families.h"
#include "model/families/latent_experts.h"

namespace gloam {

Decoder assemble_deepseek_v3(const Scope& root, const Config& config, const std::string& index_pattern) {
  return assemble_latent_experts(root, config, index_pattern);
}

// Kimi K2 beside a vision tower, which is carried through.
Decoder assemble_kimi_k25(const Scope& root, const Config& config, const std::string& index_pattern) {
  root.carry("vision_tower");
  root.carry("mm_projector");
  return assemble_latent_experts(root.child("language_model"), config, index_pattern);
}

// Its attention turns interleaved pairs, but its indexer pairs each channel with one in the other half.
Decoder assemble_deepseek_v32(const Scope& root, const Config& config, const std::string& index_pattern) {
  config.expect("rope_interleave", true);
  config.expect("indexer_rope_interleave", false);
  return assemble_latent_experts(root, config, index_pattern, {.pairing = ops::Pairing::kHalves});
}

}  // namespace gloam
