// The language-model head fused with its loss. Logits exist for a chunk of rows at a time, and the gradients are
// computed from that chunk on the spot, so the head's matmul is not repeated in the backward pass.
#pragma once

#include <functional>

#include "ops/weight.h"
#include "parallel/group.h"

namespace gloam::ops {

// The ranks of `group` hold consecutive ranges of the vocabulary, and are all given the same rows.
struct VocabularyShard {
  int64_t first_id = 0;
  Group group{};
};

// What is asked of the head for each row.
struct HeadTargets {
  Tensor ids;              // [rows], int64
  double temperature = 1;  // which divides the logits

  // From the log-probabilities of some rows to their float32 weights in the loss. Each is 1 if there is no function, or
  // if its result is undefined. It is called only if a gradient is wanted.
  std::function<Tensor(const Tensor& logprobs, Range rows)> weigh = nullptr;

  double z_weight = 0;  // in the loss, of each row's squared log-sum of exponentials
  bool wants_hits = false;
};

struct HeadLoss {
  Tensor logprobs;  // [rows], float32: log p(target), with no gradient

  // The scalar -sum(weights * logprobs) + z_weight * z_loss. Each rank's backward pass gives its shard's part of the
  // gradients.
  Tensor loss;
  Tensor z_loss{};  // with a z_weight: the sum of those squares, with no gradient
  Tensor hits{};    // if wanted: [rows], float32: 1 where no logit is above the target's, and otherwise 0
};

// A GPU's matmuls need thousands of rows to be worth reading the head for.
inline int64_t most_logits_at_once(int64_t vocabulary, bool on_gpu) {
  return on_gpu ? std::max(int64_t{1} << 28U, 2048 * vocabulary) : int64_t{1} << 25U;
}

// x: [rows, hidden].
HeadLoss head_loss(const Backend& backend, const Tensor& x, const Weight& weight, const HeadTargets& targets,
                   const VocabularyShard& shard = {}, std::optional<int64_t> most_logits = std::nullopt);

}  // namespace gloam::ops
