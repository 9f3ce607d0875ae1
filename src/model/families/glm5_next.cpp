// GLM-5.3-Flash: linear attention in most layers, sparse latent attention with a pooled indexer and no rotary part in
// the others, and hyper-connections around every block. Its vision tower is carried through.
#include "model/families/families.h"
#include "model/families/latent_experts.h"
#include "model/layers/delta_attention.h"

namespace gloam {
namespace {

constexpr double kDefaultLeastLogDecay = -5;

// The published config has these in linear_attn_config, which wins over the keys that transformers saves.
DeltaShape read_delta_shape(const Config& config, double epsilon) {
  const bool nested = config.has("linear_attn_config");
  const Config linear = nested ? config.section("linear_attn_config") : Config(Json::object(), "");
  const auto size = [&](const char* inner, const char* outer, int64_t fallback) {
    return linear.size(inner, config.size(outer, fallback));
  };
  Json bound = linear.values().value("gate_lower_bound",
                                     config.values().value("linear_lower_bound", Json(kDefaultLeastLogDecay)));
  if (bound.is_null() && nested && linear.flag("safe_gate", true)) bound = kDefaultLeastLogDecay;
  config.check(bound.is_null() || (bound.is_number() && bound <= 0), "the gate's lower bound is ", excerpt(bound),
               ", but must be a number of at most 0, or null.");
  return {.hidden = config.size("hidden_size"),
          .heads = size("num_heads", "linear_num_heads", 64),
          .width = size("head_dim", "linear_head_dim", 128),
          .taps = size("short_conv_kernel_size", "linear_conv_kernel_dim", 4),
          .least_log_decay = bound.is_null() ? std::nullopt : std::optional(bound.get<double>()),
          .norm_epsilon = epsilon};
}

bool is_linear(const Config& config, int64_t layer) {
  if (!config.has("layer_types")) return layer % 4 != 3;
  return layer_type(config, "layer_types", layer,
                    {"linear_attention", kIndexedLayer, kPublishedIndexedLayer, "full_attention"}) ==
         "linear_attention";
}

}  // namespace

Decoder assemble_glm5_next(const Scope& root, const Config& config, const std::string& index_pattern) {
  config.expect("qk_rope_head_dim", 0);
  config.expect("mhc", true);
  config.expect("mla_use_nope", true);
  config.expect("output_router_logits", false);  // which would add a balancing loss
  const double epsilon = config.number("rms_norm_eps");
  const double limit = config.number("swiglu_limit", 10);
  root.carry("model.visual");

  const auto blocks = [&](const Scope& layer, int64_t index) {
    const Scope attention = layer.child("self_attn");
    LayerBlocks made;
    if (is_linear(config, index)) {
      made.mixer = std::make_unique<DeltaAttention>(attention, read_delta_shape(config, epsilon));
    } else {
      made.mixer = std::make_unique<LatentAttention>(attention, config, selector_of(index_pattern, index),
                                                     IndexerStyle{.pooled = true}, epsilon);
    }
    made.mlp = make_mlp_or_experts(layer, config, index, limit);
    made.around_mixer = std::make_unique<HyperConnection>(layer, "hc_attn", config, epsilon);
    made.around_mlp = std::make_unique<HyperConnection>(layer, "hc_ffn", config, epsilon);
    return made;
  };
  const auto mtp_blocks = [&](const Scope& layer) {  // with plain residuals
    return LayerBlocks{std::make_unique<LatentAttention>(layer.child("self_attn"), config, Selector::kOwnIndexer,
                                                         IndexerStyle{.pooled = true}, epsilon),
                       make_moe(layer, config, limit)};
  };
  return assemble_decoder(root, config,
                          {.rope_width = 0,
                           .norm_epsilon = epsilon,
                           .blocks = blocks,
                           .mtp_blocks = mtp_blocks,
                           .path = "model.language_model",
                           .streams = config.size("hc_mult")});
}

}  // namespace gloam
