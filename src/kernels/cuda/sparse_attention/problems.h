// MLA in its absorbed form, as kernels/cpu/attention/sparse_attention.h defines it. A block takes one query: its heads
// are the rows of every matmul, and its keys are gathered a stage at a time.
//
// The backward pass has four steps, none with atomics: the weights of each query's keys (SparseWeights), the queries'
// gradients from those (SparseQueryGradients), a plain matmul of the weights with the queries and the output's
// gradient, and, where that matmul has a row for each slot, the sum of those rows by key (SumByKey).
#pragma once

#include "kernels/cuda/problem.h"

namespace gloam::kernels::cuda {

inline constexpr int kLatent = 512;
inline constexpr int kRope = 64;
inline constexpr int kMostHeads = 64;

// All rows, here and below, start at multiples of 16 bytes.
struct SparseKeys {
  RowsOf<const BFloat16> rows;      // [keys, latent + rope]
  const KeySpan* spans = nullptr;   // [queries]
  RowsOf<const int32_t> selection;  // [queries, slots], as kernels::Selection; with no data, all of the span
  int32_t slots = 0;
  int32_t latent = 0;
  int32_t rope_width = 0;
};

struct SparseQueries {
  HeadsOf<const BFloat16> latents;
  HeadsOf<const BFloat16> rope_parts;
  int32_t count = 0;
  int32_t heads = 0;
  float scale = 1;  // positive
};

struct SparseAttention {
  static constexpr std::string_view kName = "sparse attention";
  SparseKeys keys;
  SparseQueries queries;
  HeadsOf<BFloat16> out;
  HeadsOf<float> statistics;  // the log of each softmax's denominator, and its largest logit
};

// For each key that a query attends to, a row of 2 * kMostHeads: the gradients of its unscaled scores, and then its
// probabilities. Other rows are not touched.
struct KeyWeights {
  HeadsOf<BFloat16> rows;  // [queries, slots or keys, 2 * kMostHeads]
  bool by_key = false;
  int32_t first_key = 0;  // of `rows` if they go by key, and of `slot_of`
};

struct SparseWeights {
  static constexpr std::string_view kName = "sparse attention's weights";
  SparseKeys keys;
  SparseQueries queries;
  HeadsOf<const BFloat16> out;
  HeadsOf<const BFloat16> out_gradient;
  HeadsOf<const float> statistics;
  KeyWeights weights;
  RowsOf<int16_t> slot_of;  // [keys, queries], unless the weights go by key. Entries of other keys are not touched.
};

struct SparseQueryGradients {
  static constexpr std::string_view kName = "sparse attention's query gradients";
  SparseKeys keys;
  KeyWeights weights;
  int32_t queries = 0;
  int32_t heads = 0;
  HeadsOf<BFloat16> latents;
  HeadsOf<BFloat16> rope_parts;
};

// sums[key] += the sum of rows[query, slot_of[key, query]], in the order of the queries, where that slot is not -1
struct SumByKey {
  static constexpr std::string_view kName = "sparse attention's key gradients";
  HeadsOf<const BFloat16> rows;
  RowsOf<const int16_t> slot_of;
  int32_t keys = 0;
  int32_t queries = 0;
  int32_t width = 0;
  RowsOf<float> sums;
};

}  // namespace gloam::kernels::cuda
