// The indexer's scores and their top-k, a few queries at a time, so that no [queries, keys] array exists.
#pragma once

#include "kernels/matrix.h"
#include "kernels/visibility.h"

namespace gloam::kernels {

// score(query, key) = the sum over heads h of weights[query, h] * max(queries[query, h] . keys[key], 0)
struct Indexer {
  Heads queries;   // [queries, heads, width]
  Matrix weights;  // [queries, heads], float32
  Matrix keys;     // [keys, width]
  std::span<const Run> runs;
  int64_t slots = 0;
  int32_t* selection = nullptr;  // [queries, slots], as Selection reads it
};

// Selects each query's best keys. Ties go to the lower position. A query that sees at most `slots` keys takes all.
void select_keys(const Indexer& problem);

}  // namespace gloam::kernels
