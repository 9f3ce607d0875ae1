// Where a parameter lives. Loading, reducing gradients, the norm, the optimizer and saving all read this one record.
#pragma once

#include "formats/box.h"
#include "parallel/group.h"

namespace gloam {

// What the replicas of a slice keep only a share of, each some of its rows.
enum class Sharding : uint8_t { kNothing, kOptimizerState, kWeights };

struct Placement {
  bool held = true;      // false for another stage's layer or another rank's expert
  Box slice{};           // the part of the tensor that this rank computes with
  int64_t granules = 0;  // the most slices that tensor parallel could cut it into, or 0 if it stays whole

  // The ranks that compute with the same slice. Each has a part of its gradient: see parallel/collectives.h.
  const Group* replicas = nullptr;
  Sharding sharding = Sharding::kNothing;

  int64_t slice_rows() const { return slice.ranges.front().size(); }

  // The rows of the slice that a replica updates.
  Range shard_rows(int64_t replica) const {
    return sharding == Sharding::kNothing ? Range{0, slice_rows()} : share(slice_rows(), replicas->size(), replica);
  }
  Range shard_rows() const { return shard_rows(replicas->rank()); }
  Box shard() const { return slice.rows(shard_rows()); }

  // Whether this rank speaks for its shard, in the norm and in saving. Each element has one such rank.
  bool owns_shard() const { return held && (sharding != Sharding::kNothing || replicas->rank() == 0); }
};

}  // namespace gloam
