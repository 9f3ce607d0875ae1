// Qwen3.5: Gated DeltaNet in most layers, and gated attention in the others. On text, its three axes of RoPE coincide.
// Its vision tower and its MTP block are carried through.
#include "model/families/families.h"
#include "model/layers/delta_net.h"
#include "model/layers/grouped_attention.h"
#include "model/layers/moe.h"
#include "model/layers/softmax_router.h"

namespace gloam {
namespace {

bool is_linear(const Config& config, int64_t layer) {
  if (!config.has("layer_types")) return (layer + 1) % config.size("full_attention_interval", 4) != 0;
  return layer_type(config, "layer_types", layer, {"linear_attention", "full_attention"}) == "linear_attention";
}

std::unique_ptr<Block> make_mlp(const Scope& mlp, const Config& config, bool has_experts) {
  const auto shape = [&](const char* width) { return MlpShape{config.size("hidden_size"), config.size(width)}; };
  if (!has_experts) return std::make_unique<Mlp>(mlp, shape("intermediate_size"));
  config.expect("norm_topk_prob", true);
  config.expect("mlp_only_layers", Json::array());
  return std::make_unique<Moe>(
      mlp, shape("moe_intermediate_size"), std::make_unique<SoftmaxRouter>(mlp, "gate", config, /*normalise=*/true),
      [&] { return std::make_unique<GatedMlp>(mlp, "shared_expert", shape("shared_expert_intermediate_size")); });
}

}  // namespace

Decoder assemble_qwen3_5(const Scope& root, const Config& config, bool has_experts, bool has_vision) {
  config.expect("attn_output_gate", true);
  root.carry("mtp");
  if (has_vision) root.carry("model.visual");
  const double epsilon = config.number("rms_norm_eps");
  AttentionStyle style = AttentionStyle::of(config);
  style.norms = {epsilon, Gain::kOnePlusWeight};
  style.gated = true;
  const auto blocks = [&](const Scope& layer, int64_t index) {
    LayerBlocks made;
    if (is_linear(config, index)) {
      made.mixer = std::make_unique<DeltaNet>(layer.child("linear_attn"), config, epsilon);
    } else {
      made.mixer = std::make_unique<GroupedAttention>(layer.child("self_attn"), config, style);
    }
    made.mlp = make_mlp(layer.child("mlp"), config, has_experts);
    return made;
  };
  return assemble_decoder(root, config,
                          {.rope_width = style.head_width,
                           .norm_epsilon = epsilon,
                           .blocks = blocks,
                           .path = has_vision ? "model.language_model" : "model",
                           .gain = Gain::kOnePlusWeight,
                           .rotary_share = 0.25});
}

}  // namespace gloam
