// The language-model head fused with its loss. Logits exist for a chunk of rows at a time, and the gradients are
// computed from that chunk on the spot, so the head's product is not repeated in the backward pass.
#pragma once

#include "ops/weight.h"
#include "parallel/group.h"

namespace gloam::ops {

// The ranks of `group` hold consecutive ranges of the vocabulary, and are all given the same rows.
struct VocabularyShard {
  int64_t first_id = 0;
  Group group{};
};

struct HeadLoss {
  Tensor logprobs;  // [rows], float32: log p(target), with no gradient
  Tensor loss;      // the scalar -sum(logprobs). Each rank's backward pass gives its shard's part of the gradients.
};

inline constexpr int64_t kMostLogitsAtOnce = int64_t{1} << 25U;

// x: [rows, hidden]. targets: [rows], int64.
HeadLoss head_loss(const Tensor& x, const Weight& weight, const Tensor& targets, const VocabularyShard& shard = {},
                   int64_t most_logits = kMostLogitsAtOnce);

}  // namespace gloam::ops
