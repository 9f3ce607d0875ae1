// The indexer on the GPU's kernels, which round queries and keys to bfloat16.
#pragma once

#include "ops/top_k.h"

namespace gloam::ops {

inline constexpr int64_t kScoresAtOnce = int64_t{1} << 26;  // 256 MiB

// As select_keys, or undefined if no kernel fits. It takes the queries in batches that have at most `most_scores`
// scores, but never fewer than one group of them.
Tensor select_keys_on_gpu(const IndexerInputs& inputs, const Runs& runs, int64_t slots,
                          int64_t most_scores = kScoresAtOnce);

}  // namespace gloam::ops
