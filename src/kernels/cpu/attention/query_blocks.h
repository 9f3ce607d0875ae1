// The blocks of queries that flash attention takes at a time, and the keys that each attends to. All heads share them.
#pragma once

#include <map>
#include <vector>

#include "kernels/visibility.h"

namespace gloam::kernels {

inline constexpr int64_t kBlockQueries = 64;  // a bit for each in a key's word of visibility

// Room for one head's scores, of each block with every key that its last query sees.
int64_t kept_flash_scores(std::span<const Run> runs);

// Some keys that some query of a block attends to. Bit q of a key's word says whether query q does.
struct BlockKeys {
  std::vector<int32_t> positions;
  std::vector<uint64_t> visible;
  int64_t first_score = 0;  // among a head's kept scores. Each key has a row of them, padded to whole vectors.
};

class QueryBlocks {
 public:
  explicit QueryBlocks(const Visibility& visibility);

  // The block's keys among these positions, which they are then counted from.
  void list_keys(const Run& block, Range positions, BlockKeys& listed) const;

  int64_t scores_of_a_head() const { return scores_; }

 private:
  bool selects_;
  int64_t scores_ = 0;
  std::map<int64_t, BlockKeys> blocks_;  // by their first rows. Without a selection they list no keys.
};

}  // namespace gloam::kernels
