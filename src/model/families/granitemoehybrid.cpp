// Granite 4: Mamba-2 layers with a few of grouped-query attention, perhaps experts, and constant factors on everything.
#include "model/families/families.h"
#include "model/layers/grouped_attention.h"
#include "model/layers/mamba.h"
#include "model/layers/moe.h"
#include "model/layers/softmax_router.h"

namespace gloam {
namespace {

bool is_mamba(const Config& config, int64_t layer) {
  if (!config.has("layer_types")) return true;
  const std::string type =
      layer_type(config, "layer_types", layer, {"mamba", "linear_attention", "attention", "full_attention"});
  return type == "mamba" || type == "linear_attention";
}

std::unique_ptr<Block> make_mlp(const Scope& layer, const Config& config) {
  const int64_t hidden = config.size("hidden_size");
  const auto shared = [&] {
    return std::make_unique<StackedMlp>(layer.child("shared_mlp"), hidden, config.size("shared_intermediate_size"));
  };
  if (config.integer("num_local_experts", 0) == 0) return shared();
  const Scope moe = layer.child("block_sparse_moe");
  return std::make_unique<Moe>(moe, MlpShape{hidden, config.size("intermediate_size")},
                               std::make_unique<SoftmaxRouter>(moe, "router.layer", config, /*normalise=*/true),
                               shared);
}

}  // namespace

Decoder assemble_granitemoehybrid(const Scope& root, const Config& config, const std::string& /*index_pattern*/) {
  AttentionStyle attention = AttentionStyle::of(config);
  attention.scale = config.number("attention_multiplier", 1);
  const double epsilon = config.number("rms_norm_eps");
  const std::string positions = config.text("position_embedding_type", "nope");
  if (positions != "rope") config.expect("position_embedding_type", "nope");

  const auto blocks = [&](const Scope& layer, int64_t index) {
    LayerBlocks made;
    if (is_mamba(config, index)) {
      made.mixer = std::make_unique<Mamba>(layer.child("mamba"), config, epsilon);
    } else {
      made.mixer = std::make_unique<GroupedAttention>(layer.child("self_attn"), config, attention);
    }
    made.mlp = make_mlp(layer, config);
    made.around_mixer = std::make_unique<Residual>(config.number("residual_multiplier", 1));
    made.around_mlp = std::make_unique<Residual>(config.number("residual_multiplier", 1));
    return made;
  };
  return assemble_decoder(root, config,
                          {.rope_width = positions == "rope" ? attention.head_width : 0,
                           .norm_epsilon = epsilon,
                           .blocks = blocks,
                           .embedding_scale = config.number("embedding_multiplier", 1),
                           .logit_scale = 1 / config.number("logits_scaling", 1)});
}

}  // namespace gloam
