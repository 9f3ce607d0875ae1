// The input as a model's config.json and as an adapter_config.json, up to the tensors that each declares.
#include "harness.h"
#include "weights/adapters.h"
#include "weights/whole_modules.h"

namespace gloam::fuzz {
namespace {

constexpr int64_t kMostLayers = 4;  // more would only take longer

void read_as_model(const Config& config) {
  read_block_size(config);
  const int64_t layers = std::min(text_config(config).size("num_hidden_layers"), kMostLayers);
  ModelSettings settings{layers, std::nullopt};
  settings.mtp_steps = announces_mtp(config, settings) ? 1 : 0;
  const Mesh mesh;
  Model(config, settings, mesh).own_config();
}

void read_as_adapter(const Config& config) {
  static const Config kBase(Json::parse(R"({"model_type": "deepseek_v3", "vocab_size": 8, "hidden_size": 8,
      "tie_word_embeddings": true, "rms_norm_eps": 1e-5, "num_hidden_layers": 1, "first_k_dense_replace": 0,
      "num_attention_heads": 1, "num_key_value_heads": 1, "q_lora_rank": 2, "kv_lora_rank": 2, "qk_nope_head_dim": 2,
      "qk_rope_head_dim": 2, "v_head_dim": 2, "moe_intermediate_size": 2, "n_routed_experts": 2, "n_shared_experts": 1,
      "num_experts_per_tok": 1, "n_group": 1, "topk_group": 1, "routed_scaling_factor": 1})"),
                            "config.json");
  static const Mesh kMesh;
  static const Model kAccepted(kBase, {}, kMesh);  // so that a refusal below is the adapter's

  may_refuse([&] {
    const LoraConfig adapter(config);
    Model model(config_under(adapter, kBase), {}, kMesh);
    declare_adapter(model, adapter);
    whole_tensors(model, adapter);
    adapter.for_saving(adapted_modules(model), "base", adapter.dropout());
  });
}

}  // namespace

void read_everywhere(std::string_view input) {
  std::optional<Config> config;
  may_refuse([&] { config = Config::read(put("config.json", input)); });
  if (!config) return;
  may_refuse([&] { read_as_model(*config); });
  read_as_adapter(*config);
}

}  // namespace gloam::fuzz
