// Where a parameter lives. Loading, reducing gradients, the norm, the optimizer and saving all read this one record.
#pragma once

#include "parallel/group.h"
#include "tensor/box.h"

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

  // An expert's matrix is sharded as one of the matrices of all this rank's experts, stacked by rows.
  int64_t place_in_stack = 0;
  int64_t stack_size = 1;

  int64_t slice_rows() const { return slice.ranges.front().size(); }

  // The rows of the slice that a replica updates.
  Range shard_rows(int64_t replica) const {
    const int64_t rows = slice_rows();
    if (sharding == Sharding::kNothing) return {0, rows};
    const Range own = share(stack_size * rows, replicas->size(), replica).shifted(-place_in_stack * rows);
    return {std::clamp<int64_t>(own.begin, 0, rows), std::clamp<int64_t>(own.end, 0, rows)};
  }
  Range shard_rows() const { return shard_rows(replicas->rank()); }
  Box shard() const { return slice.rows(shard_rows()); }

  // Whether this rank speaks for its shard, in the norm and in saving. Each element has one such rank.
  bool owns_shard() const { return held && (sharding != Sharding::kNothing || replicas->rank() == 0); }
};

}  // namespace gloam
