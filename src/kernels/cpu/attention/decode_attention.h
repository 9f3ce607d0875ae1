// Attention in decoding, where each sequence has one query and its keys lie in a KV cache.
#pragma once

#include "kernels/cpu/attention/flash_attention.h"

namespace gloam::kernels {

// Each run has one query. Over MLA's latents there is one key head, and the values are the keys' first channels.
void decode_attention(const FlashAttention& problem);

}  // namespace gloam::kernels
