#include "formats/config_defaults.h"

namespace gloam {
namespace {

// Each row is a key, and then its default for each of the types. A key with one default for all is not here: the code
// that reads it has that default.
constexpr const char* kTable = R"({
  "types": ["glm_moe_dsa", "glm5_next", "glm4_moe_lite", "deepseek_v32", "deepseek_v3", "granitemoehybrid", "llama"],
  "keys": {
    "vocab_size":               [154880, 154880,  154880, 129280, 129280, 32000, 32000],
    "max_position_embeddings":  [202752, 1048576, 202752, 163840, 4096,   2048,  2048],
    "num_hidden_layers":        [78,     45,      47,     61,     61,     32,    32],
    "hidden_size":              [6144,   4096,    2048,   7168,   7168,   4096,  4096],
    "intermediate_size":        [12288,  12288,   10240,  18432,  18432,  11008, 11008],
    "rms_norm_eps":             [1e-5,   1e-5,    1e-5,   1e-6,   1e-6,   1e-6,  1e-6],
    "num_attention_heads":      [64,     64,      20,     128,    128,    32,    32],
    "q_lora_rank":              [2048,   1536,    768,    1536,   1536,   null,  null],
    "kv_lora_rank":             [512,    512,     512,    512,    512,    null,  null],
    "qk_nope_head_dim":         [192,    256,     192,    128,    128,    null,  null],
    "qk_rope_head_dim":         [64,     0,       64,     64,     64,     null,  null],
    "v_head_dim":               [256,    256,     256,    128,    128,    null,  null],
    "index_topk":               [2048,   2048,    null,   2048,   null,   null,  null],
    "index_n_heads":            [32,     32,      null,   64,     null,   null,  null],
    "index_head_dim":           [128,    128,     null,   128,    null,   null,  null],
    "index_kpool":              [null,   16,      null,   null,   null,   null,  null],
    "hc_mult":                  [null,   4,       null,   null,   null,   null,  null],
    "first_k_dense_replace":    [3,      3,       1,      3,      3,      null,  null],
    "moe_intermediate_size":    [2048,   2048,    1536,   2048,   2048,   null,  null],
    "n_routed_experts":         [256,    288,     64,     256,    256,    null,  null],
    "num_experts_per_tok":      [8,      8,       4,      8,      8,      null,  null],
    "n_group":                  [1,      1,       1,      8,      8,      null,  null],
    "topk_group":               [1,      1,       1,      4,      4,      null,  null],
    "routed_scaling_factor":    [2.5,    2.5,     1.8,    2.5,    2.5,    null,  null],
    "num_local_experts":        [null,   null,    null,   null,   null,   8,     null],
    "shared_intermediate_size": [null,   null,    null,   null,   null,   1024,  null],
    "mamba_n_heads":            [null,   null,    null,   null,   null,   128,   null],
    "mamba_d_state":            [null,   null,    null,   null,   null,   256,   null]
  }
})";

}  // namespace

std::string architecture_name(const std::string& model_type) {
  return model_type == "kimi_k2" ? "deepseek_v3" : model_type;
}

Config with_transformers_defaults(const Config& text, const std::string& model_type) {
  static const Json kDefaults = Json::parse(kTable);
  const std::vector<std::string> types = kDefaults["types"];
  const auto type = std::ranges::find(types, architecture_name(model_type));
  if (type == types.end()) return text;
  Json defaults = Json::object();
  for (const auto& [key, row] : kDefaults["keys"].items()) {
    if (const Json& value = row[type - types.begin()]; !value.is_null()) defaults[key] = value;
  }
  if (text.values().contains("q_lora_rank")) defaults.erase("q_lora_rank");  // null means no query latent
  return text.with_defaults(defaults);
}

}  // namespace gloam
