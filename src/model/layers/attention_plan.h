// Dividing a micro-batch's queries between MLA's two forms.
#pragma once

#include "ops/attention.h"

namespace gloam {

// Some of a micro-batch's queries.
struct QuerySubset {
  ops::Runs runs;             // with rows counted within the subset
  std::vector<int64_t> rows;  // in the micro-batch
};

struct AttentionPlan {
  QuerySubset expanded;           // its runs refer to `key_rows`
  std::vector<int64_t> key_rows;  // the keys that must be expanded
  QuerySubset absorbed;
};

// Queries before position `crossover` are expanded, and the others absorbed.
AttentionPlan plan_attention(const ops::Runs& runs, int64_t crossover);

}  // namespace gloam
