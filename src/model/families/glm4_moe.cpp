// GLM-4.5, 4.6, 4.7 and Air: DeepSeek-V3's experts and MTP block, behind grouped-query attention.
#include "model/families/families.h"
#include "model/families/latent_experts.h"
#include "model/layers/grouped_attention.h"

namespace gloam {

Decoder assemble_glm4_moe(const Scope& root, const Config& config, const std::string& /*index_pattern*/) {
  const double epsilon = config.number("rms_norm_eps");
  AttentionStyle style = AttentionStyle::of(config);
  style.output_bias = false;
  if (config.flag("use_qk_norm", false)) style.norms = {epsilon};
  const auto attention = [&](const Scope& layer) {
    return std::make_unique<GroupedAttention>(layer.child("self_attn"), config, style);
  };
  const auto blocks = [&](const Scope& layer, int64_t index) {
    return LayerBlocks{attention(layer), make_mlp_or_experts(layer, config, index)};
  };
  const auto mtp_blocks = [&](const Scope& layer) { return LayerBlocks{attention(layer), make_moe(layer, config)}; };
  return assemble_decoder(root, config,
                          {.rope_width = style.head_width,
                           .norm_epsilon = epsilon,
                           .blocks = blocks,
                           .mtp_blocks = mtp_blocks,
                           .rotary_share = 0.5});
}

}  // namespace gloam
