// GLM-4.7-Flash: DeepSeek-V3's layers, with other defaults.
#include "model/families/families.h"
#include "model/families/latent_experts.h"

namespace gloam {

Decoder assemble_glm4_moe_lite(const Scope& root, const Config& config, const std::string& index_pattern) {
  const Json defaults{{"rms_norm_eps", 1e-5}, {"first_k_dense_replace", 1}, {"routed_scaling_factor", 1.8}};
  return assemble_latent_experts(root, config.with_defaults(defaults), index_pattern);
}

}  // namespace gloam
