#include "formats/config_defaults.h"

namespace gloam {
namespace {

// Each row is a key, and then its default for each of the types. A key with one default for all is not here: the code
// that reads it has that default.
constexpr const char* kTables = R"([{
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
    "num_experts_per_tok":      [8,      8,       4,      8,      8,      2,     null],
    "n_group":                  [1,      1,       1,      8,      8,      null,  null],
    "topk_group":               [1,      1,       1,      4,      4,      null,  null],
    "routed_scaling_factor":    [2.5,    2.5,     1.8,    2.5,    2.5,    null,  null],
    "num_local_experts":        [null,   null,    null,   null,   null,   8,     null],
    "shared_intermediate_size": [null,   null,    null,   null,   null,   1024,  null],
    "mamba_n_heads":            [null,   null,    null,   null,   null,   128,   null],
    "mamba_d_state":            [null,   null,    null,   null,   null,   256,   null]
  }
}, {
  "types": ["glm4_moe", "qwen2", "qwen3", "qwen3_moe", "qwen3_5_text", "qwen3_5_moe_text"],
  "keys": {
    "vocab_size":                      [151552, 151936, 151936, 151936, 248320, 248320],
    "max_position_embeddings":         [131072, 32768,  32768,  32768,  32768,  32768],
    "num_hidden_layers":               [46,     32,     32,     24,     32,     40],
    "hidden_size":                     [4096,   4096,   4096,   2048,   4096,   2048],
    "intermediate_size":               [10944,  22016,  22016,  6144,   12288,  null],
    "rms_norm_eps":                    [1e-5,   1e-6,   1e-6,   1e-6,   1e-6,   1e-6],
    "num_attention_heads":             [96,     32,     32,     32,     16,     16],
    "num_key_value_heads":             [8,      null,   null,   4,      4,      2],
    "head_dim":                        [null,   null,   128,    null,   256,    256],
    "first_k_dense_replace":           [1,      null,   null,   null,   null,   null],
    "moe_intermediate_size":           [1408,   null,   null,   768,    null,   512],
    "shared_expert_intermediate_size": [null,   null,   null,   null,   null,   512],
    "n_routed_experts":                [128,    null,   null,   128,    null,   256],
    "num_experts_per_tok":             [8,      null,   null,   8,      null,   8],
    "routed_scaling_factor":           [1.0,    null,   null,   null,   null,   null]
  }
}])";

}  // namespace

std::string architecture_name(const std::string& model_type) {
  if (model_type == "kimi_k2" || model_type == "kimi_k25") return "deepseek_v3";
  return model_type == "qwen3_5" || model_type == "qwen3_5_moe" ? model_type + "_text" : model_type;
}

Config with_transformers_defaults(const Config& text, const std::string& model_type) {
  static const Json kDefaults = Json::parse(kTables);
  Json defaults = Json::object();
  for (const Json& table : kDefaults) {
    const std::vector<std::string> types = table["types"];
    const auto type = std::ranges::find(types, architecture_name(model_type));
    if (type == types.end()) continue;
    for (const auto& [key, row] : table["keys"].items()) {
      if (const Json& value = row[type - types.begin()]; !value.is_null()) defaults[key] = value;
    }
  }
  if (text.values().contains("q_lora_rank")) defaults.erase("q_lora_rank");  // null means no query latent
  return text.with_defaults(defaults);
}

int64_t routed_experts(const Config& text) {
  for (const char* key : {"num_experts", "num_local_experts", "n_routed_experts"}) {
    if (text.has(key)) return text.integer(key, 0);
  }
  return 0;
}

}  // namespace gloam
