// Teaching an indexer to score keys as a layer's attention weighs them. Both functions work on a block of queries at a
// time, so their memory is linear in the length on any device.
#pragma once

#include "ops/top_k.h"

namespace gloam::ops {

// An indexer's candidates are pools of so many neighbouring tokens. Pool c of a sample has its key in row
// `first_key` + c of `inputs.keys`, so with pools of one token those are the tokens' keys.
struct Student {
  IndexerInputs inputs;
  int64_t pool_size = 1;
  int64_t slots = 0;  // the pools that a query selects
};

// Attention whose heads all share their keys, as MLA's do in the absorbed form.
struct Teacher {
  Tensor queries;  // [queries, heads, width]
  Tensor keys;     // [keys, width]
  double scale;
};

// The most scores that exist at once: what a CPU's caches hold, and what keeps a GPU busy.
inline int64_t most_scores_on(at::Device device) { return int64_t{1} << (device.is_cpu() ? 20U : 28U); }

// The float32 sum of KL(p || q) over the queries of the runs, which need not cover all. p is the teacher's attention
// over the selected tokens, averaged over heads, summed within each whole pool and renormalised. q is the softmax of
// the student's scores of those pools. Only the student gets a gradient, which is computed on the spot.
Tensor indexer_loss(const Backend& backend, const Student& student, const Teacher& teacher,
                    const Visibility& visibility, int64_t most_scores);

// Recall needs dense attention, so it is measured at only every so many positions.
inline constexpr int64_t kRecallStride = 32;

// The share of dense attention that falls on the tokens that the student selects, at every kRecallStride-th position
// from the first that leaves a token out. Returns [2], float32: the sum of those shares, and their number.
Tensor attention_recall(const Student& student, const Teacher& teacher, const Runs& runs, int64_t most_scores);

}  // namespace gloam::ops
