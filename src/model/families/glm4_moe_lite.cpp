// GLM-4.7-Flash: DeepSeek-V3's layers, with other defaults.
#include "model/families/families.h"
#include "model/families/latent_experts.h"

namespace gloam {

Config with_glm4_moe_lite_defaults(const Config& config) {
  return config.with_defaults({{"rms_norm_eps", 1e-5}, {"first_k_dense_replace", 1}, {"routed_scaling_factor", 1.8}});
}

Decoder assemble_glm4_moe_lite(const Scope& root, const Config& config, const std::string& index_pattern) {
  return assemble_latent_experts(root, with_glm4_moe_lite_defaults(config), index_pattern);
}

}  // namespace gloam
