// Llama, and the many small models that share its architecture.
#include "model/families/families.h"
#include "model/layers/grouped_attention.h"
#include "model/layers/mlp.h"

namespace gloam {

Decoder assemble_llama(const Scope& root, const Config& config, const std::string& /*index_pattern*/) {
  config.expect("rope_interleaved", false);
  const int64_t hidden = config.size("hidden_size");
  const AttentionStyle attention = AttentionStyle::of(config);
  const auto blocks = [&](const Scope& layer, int64_t /*index*/) {
    return LayerBlocks{std::make_unique<GroupedAttention>(layer.child("self_attn"), config, attention),
                       std::make_unique<Mlp>(layer.child("mlp"), MlpShape{.hidden = hidden,
                                                                          .width = config.size("intermediate_size"),
                                                                          .bias = config.flag("mlp_bias", false)})};
  };
  return assemble_decoder(root, config, {attention.head_width, config.number("rms_norm_eps"), blocks});
}

}  // namespace gloam
