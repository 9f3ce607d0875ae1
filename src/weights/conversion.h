// Turning a model with dense latent attention into a glm_moe_dsa one, which differs only by its indexers.
#pragma once

#include <optional>

#include "formats/config.h"

namespace gloam {

// Each defaults to the config's key of the same name, and then to GLM-5's value.
struct NewIndexers {
  std::optional<int64_t> index_topk;
  std::optional<int64_t> index_n_heads;
  std::optional<int64_t> index_head_dim;
  uint64_t seed = 0;
};

// The config of a model that computes the same on samples of up to index_topk tokens, with an indexer in every layer.
Config with_indexers(const Config& dense, const NewIndexers& indexers);

}  // namespace gloam
