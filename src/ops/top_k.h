// Top-k choices: of keys by the indexer, and of anything by its scores. Ties go to the lower index.
#pragma once

#include "ops/attention.h"

namespace gloam::ops {

// [rows, k], int64: the columns of each row's largest scores, ascending.
Tensor top_k(const Tensor& scores, int64_t k);

// How far `chosen` (boolean, like `scores`) is from a top-k: the most by which a score left out exceeds one taken,
// as a share of the RMS of its row's scores. Scores of -inf are not on offer. It is 0 for a true top-k.
double regret(const Tensor& scores, const Tensor& chosen);

// score(query, key) = the sum over heads h of weights[query, h] * max(queries[query, h] . keys[key], 0)
struct IndexerInputs {
  Tensor queries;  // [queries, heads, width]
  Tensor weights;  // [queries, heads], float32
  Tensor keys;     // [keys, width]
};

// The selection of each query's `slots` best keys, as Visibility takes it.
Tensor select_keys(const Backend& backend, const IndexerInputs& inputs, const Runs& runs, int64_t slots);

// The regret of a selection that was made elsewhere. It is infinite if a query has the wrong number of keys.
double selection_regret(const IndexerInputs& inputs, const Visibility& visibility);

}  // namespace gloam::ops
