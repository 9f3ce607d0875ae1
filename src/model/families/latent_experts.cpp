#include "model/families/latent_experts.h"

#include "model/layers/moe.h"
#include "model/layers/sigmoid_router.h"

namespace gloam {

std::unique_ptr<Block> make_moe(const Scope& layer, const Config& config, double swiglu_limit) {
  const Scope mlp = layer.child("mlp");
  const MlpShape expert{config.size("hidden_size"), config.size("moe_intermediate_size"), swiglu_limit};
  const auto shared = [&]() -> std::unique_ptr<Block> {
    const int64_t width = config.integer("n_shared_experts", 0, 1) * expert.width;
    if (width > 0) {
      return std::make_unique<Mlp>(mlp.child("shared_experts"), MlpShape{expert.hidden, width, swiglu_limit});
    }
    mlp.carry("shared_experts");  // transformers saves them with no channels
    return nullptr;
  };
  return std::make_unique<Moe>(mlp, expert, std::make_unique<SigmoidRouter>(mlp, config), shared);
}

std::unique_ptr<Block> make_mlp_or_experts(const Scope& layer, const Config& config, int64_t index,
                                           double swiglu_limit) {
  config.expect("moe_layer_freq", 1);
  config.expect("mlp_bias", false);
  const bool sparse = config.has("mlp_layer_types")
                          ? layer_type(config, "mlp_layer_types", index, {"dense", "sparse"}) == "sparse"
                          : index >= config.integer("first_k_dense_replace", 0);
  if (sparse) return make_moe(layer, config, swiglu_limit);
  return std::make_unique<Mlp>(layer.child("mlp"),
                               MlpShape{config.size("hidden_size"), config.size("intermediate_size"), swiglu_limit});
}

Selector selector_of(const std::string& index_pattern, int64_t layer) {
  if (index_pattern.empty()) return Selector::kNone;
  return index_pattern[layer] == 'F' ? Selector::kOwnIndexer : Selector::kEarlierLayer;
}

Decoder assemble_latent_experts(const Scope& root, const Config& config, const std::string& index_pattern,
                                IndexerStyle indexer) {
  // The two latent norms take this epsilon too, as in the servers and in Z.ai's own trainer. transformers fixes 1e-6.
  const double epsilon = config.number("rms_norm_eps");
  using Names = std::vector<std::string>;
  const Names layer_types =
      index_pattern.empty() ? Names{"full_attention"} : Names{kIndexedLayer, kPublishedIndexedLayer};
  const auto blocks = [&](const Scope& layer, int64_t index) {
    if (config.has("layer_types")) layer_type(config, "layer_types", index, layer_types);
    return LayerBlocks{std::make_unique<LatentAttention>(layer.child("self_attn"), config,
                                                         selector_of(index_pattern, index), indexer, epsilon),
                       make_mlp_or_experts(layer, config, index)};
  };
  const auto mtp_blocks = [&](const Scope& layer) {
    const Selector selector = index_pattern.empty() ? Selector::kNone : Selector::kOwnIndexer;
    return LayerBlocks{std::make_unique<LatentAttention>(layer.child("self_attn"), config, selector, indexer, epsilon),
                       make_moe(layer, config)};
  };
  // The config's head_dim is not read: GLM-5.2 publishes the content width there, and GLM-5 the rotary one.
  return assemble_decoder(root, config, {config.integer("qk_rope_head_dim", 0), epsilon, blocks, mtp_blocks});
}

}  // namespace gloam
