// What DeepSeek-V3 and its descendants have in common: latent attention, a few dense MLPs, and then experts.
#pragma once

#include "model/decoder.h"
#include "model/layers/latent_attention.h"

namespace gloam {

// With DeepSeek-V3's router.
std::unique_ptr<Block> make_moe(const Scope& layer, const Config& config, double swiglu_limit = INFINITY);

// A dense MLP or a mixture of experts, as the config has it for this layer.
std::unique_ptr<Block> make_mlp_or_experts(const Scope& layer, const Config& config, int64_t index,
                                           double swiglu_limit = INFINITY);

// In layer_types: transformers' name for a layer with sparse attention, and the one that the published configs have.
inline constexpr const char* kIndexedLayer = "indexed_attention";
inline constexpr const char* kPublishedIndexedLayer = "deepseek_sparse_attention";

Selector selector_of(const std::string& index_pattern, int64_t layer);

// A whole decoder of those. An empty pattern makes its attention dense.
Decoder assemble_latent_experts(const Scope& root, const Config& config, const std::string& index_pattern,
                                IndexerStyle indexer = {});

}  // namespace gloam
