// GLM-5, 5.1 and 5.2: sparse latent attention in every layer, a few dense MLPs, and then experts.
#include "model/experts.h"
#include "model/families/families.h"
#include "model/latent_attention.h"

namespace gloam {
namespace {

bool has_experts(const Config& config, int64_t layer) {
  if (!config.has("mlp_layer_types")) return layer >= config.integer("first_k_dense_replace", 0, 3);
  const std::vector<std::string> types = config.texts("mlp_layer_types");
  config.check(layer < std::ssize(types) && (types[layer] == "dense" || types[layer] == "sparse"),
               R"(mlp_layer_types must say "dense" or "sparse" for layer )", layer, ".");
  return types[layer] == "sparse";
}

}  // namespace

Decoder assemble_glm_moe_dsa(const Scope& root, const Config& config, const std::string& index_pattern) {
  config.expect("moe_layer_freq", 1);
  config.expect("mlp_bias", false);
  config.expect("layer_types", std::vector<std::string>(config.size("num_hidden_layers"), "deepseek_sparse_attention"));
  // The two latent norms take this epsilon too, as in the servers and in Z.ai's own trainer. transformers fixes 1e-6.
  const double epsilon = config.number("rms_norm_eps", 1e-5);

  const auto blocks = [&](const Scope& layer, int64_t index) {
    const Selector selector = index_pattern[index] == 'F' ? Selector::kOwnIndexer : Selector::kEarlierLayer;
    LayerBlocks made{std::make_unique<LatentAttention>(layer.child("self_attn"), config, selector, epsilon), nullptr};
    if (has_experts(config, index)) {
      made.mlp = std::make_unique<Experts>(layer.child("mlp"), config);
    } else {
      made.mlp =
          std::make_unique<Mlp>(layer.child("mlp"), config.size("hidden_size"), config.size("intermediate_size"));
    }
    return made;
  };
  // The config's head_dim is not read: GLM-5.2 publishes the content width there, and GLM-5 the rotary one.
  return assemble_decoder(root, config, {config.integer("qk_rope_head_dim", 0), epsilon, blocks});
}

}  // namespace gloam
