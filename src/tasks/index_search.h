// The greedy search for an IndexShare pattern: in each round, the indexer whose loss is missed least is dropped.
#pragma once

#include "tasks/settings.h"

namespace gloam {

struct ScoredPattern {
  std::string pattern;
  double loss;
};

struct SearchRound {
  int64_t indexers;
  ScoredPattern searched;
  ScoredPattern uniform;  // as many of the same indexers, evenly spaced
};

// From the model's own pattern down to `keep` indexers, on `most_samples` samples from all over the data.
std::vector<SearchRound> search_index_pattern(const JobSettings& settings, int64_t keep, int64_t most_samples,
                                              World& world);

}  // namespace gloam
