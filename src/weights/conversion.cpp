#include "weights/conversion.h"

#include "formats/checkpoint.h"
#include "model/index_pattern.h"
#include "weights/serving.h"

namespace gloam {
namespace {

constexpr int64_t kSelectedTokens = 2048;
constexpr int64_t kIndexerHeads = 32;
constexpr int64_t kIndexerWidth = 128;

// The defaults of the two model types differ, so the dense one's are written out.
Config spelled_out(const Config& dense) {
  const std::string type = dense.text("model_type");
  dense.check(type == "glm4_moe_lite" || type == "deepseek_v3" || type == "kimi_k2", "model_type is ", type,
              ", and --model-type converts only dense latent attention: glm4_moe_lite, deepseek_v3 or kimi_k2.");
  return text_config(dense);
}

}  // namespace

Config with_indexers(const Config& dense, const NewIndexers& indexers) {
  Json config = spelled_out(dense).values();
  dense.check(!config["q_lora_rank"].is_null(), "q_lora_rank is null, but an indexer reads the query latent.");
  dense.check(dense.flag("rope_interleave", true), "rope_interleave is false, which glm_moe_dsa cannot express.");
  const int64_t layers = text_config(dense).size("num_hidden_layers");
  config.update({{"model_type", "glm_moe_dsa"},
                 {"architectures", {"GlmMoeDsaForCausalLM"}},
                 {"index_topk", indexers.index_topk.value_or(dense.size("index_topk", kSelectedTokens))},
                 {"index_n_heads", indexers.index_n_heads.value_or(dense.size("index_n_heads", kIndexerHeads))},
                 {"index_head_dim", indexers.index_head_dim.value_or(dense.size("index_head_dim", kIndexerWidth))},
                 {"indexer_rope_interleave", true}});
  if (dense.has("layer_types")) config["layer_types"] = std::vector<std::string>(layers, "deepseek_sparse_attention");
  config.erase("auto_map");  // it names the dense model's code
  require_dense_layers_first(config);
  write_index_pattern(config, std::string(layers, 'F'));
  return {config, dense.where()};
}

}  // namespace gloam
