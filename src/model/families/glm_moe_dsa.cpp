// GLM-5, 5.1 and 5.2: sparse latent attention in every layer, whose selection later layers may share.
#include "model/families/families.h"
#include "model/families/latent_experts.h"

namespace gloam {

Decoder assemble_glm_moe_dsa(const Scope& root, const Config& config, const std::string& index_pattern) {
  config.expect("rope_interleave", true);
  config.expect("indexer_rope_interleave", true);
  return assemble_latent_experts(root, config, index_pattern);
}

}  // namespace gloam
