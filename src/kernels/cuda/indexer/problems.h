// The indexer's scores and their top-k, for a batch of queries. See kernels/cpu/attention/indexer.h for what they mean.
#pragma once

#include "kernels/cuda/problem.h"

namespace gloam::kernels::cuda {

// Queries at consecutive positions of one sample. Each sees one key more than the one before.
struct QueryGroup {
  int32_t first_row;
  int32_t size;
  KeySpan keys;  // of the last query
};

// Each group has `group_size` rows of scores, of which only those of groups that see more than `slots` keys are used.
struct ScoredGroups {
  static constexpr int kStrideMultiple = 64;

  const QueryGroup* groups = nullptr;
  int64_t count = 0;
  int group_size = 0;
  int slots = 0;
  RowsOf<float> scores{};  // its stride covers the keys of those groups
};

struct IndexerScores {
  static constexpr std::string_view kName = "indexer_scores";

  // The heads of a group's queries fill the 256 columns of one matmul.
  static constexpr int group_size_for(int64_t heads) { return heads <= 32 ? 8 : 4; }

  int heads = 0;
  int width = 0;
  const BFloat16* queries = nullptr;  // [queries, heads, width]
  const float* weights = nullptr;     // [queries, heads]
  const BFloat16* keys = nullptr;     // [keys, width]
  ScoredGroups batch{};
};

struct IndexerTopK {
  static constexpr std::string_view kName = "indexer_top_k";

  ScoredGroups batch{};
  int32_t* selection = nullptr;  // [queries, slots]
};

}  // namespace gloam::kernels::cuda
