// Qwen2 and 2.5, which are Llama with biases, and Qwen3, which has norms on its heads instead and may have experts.
#include "model/families/families.h"
#include "model/layers/grouped_attention.h"
#include "model/layers/moe.h"
#include "model/layers/softmax_router.h"

namespace gloam {
namespace {

bool is_sparse(const Config& config, int64_t layer) {
  const Json& dense = config.value("mlp_only_layers");
  config.check(dense.is_null() || dense.is_array(), "mlp_only_layers must list layers.");
  return std::ranges::count(dense, Json(layer)) == 0 && (layer + 1) % config.size("decoder_sparse_step", 1) == 0;
}

Decoder assemble_qwen(const Scope& root, const Config& config, const AttentionStyle& attention, bool has_experts) {
  config.expect("use_sliding_window", false);
  const int64_t hidden = config.size("hidden_size");
  const auto blocks = [&](const Scope& layer, int64_t index) {
    if (config.has("layer_types")) layer_type(config, "layer_types", index, {"full_attention"});
    const Scope mlp = layer.child("mlp");
    LayerBlocks made{std::make_unique<GroupedAttention>(layer.child("self_attn"), config, attention), nullptr};
    if (has_experts && is_sparse(config, index)) {
      made.mlp = std::make_unique<Moe>(
          mlp, MlpShape{hidden, config.size("moe_intermediate_size")},
          std::make_unique<SoftmaxRouter>(mlp, "gate", config, config.flag("norm_topk_prob", false)));
    } else {
      made.mlp = std::make_unique<Mlp>(mlp, MlpShape{hidden, config.size("intermediate_size")});
    }
    return made;
  };
  return assemble_decoder(root, config, {attention.head_width, config.number("rms_norm_eps"), blocks});
}

AttentionStyle with_head_norms(const Config& config) {
  AttentionStyle style = AttentionStyle::of(config);
  style.norms = {config.number("rms_norm_eps")};
  return style;
}

}  // namespace

Decoder assemble_qwen2(const Scope& root, const Config& config, const std::string& /*index_pattern*/) {
  AttentionStyle style = AttentionStyle::of(config);
  style.input_bias = true;
  style.output_bias = false;
  return assemble_qwen(root, config, style, /*has_experts=*/false);
}

Decoder assemble_qwen3(const Scope& root, const Config& config, const std::string& /*index_pattern*/) {
  return assemble_qwen(root, config, with_head_norms(config), /*has_experts=*/false);
}

Decoder assemble_qwen3_moe(const Scope& root, const Config& config, const std::string& /*index_pattern*/) {
  return assemble_qwen(root, config, with_head_norms(config), /*has_experts=*/true);
}

}  // namespace gloam
