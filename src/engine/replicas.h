// Keeps the replicas of every parameter in step: sums their gradients, and gathers the rows that they update apart.
// It works a unit at a time, on buckets of the parameters that have the same replicas, and reads only placements.
#pragma once

#include <deque>
#include <set>

#include "engine/gathering.h"
#include "model/model.h"

namespace gloam {

class Replicas {
 public:
  explicit Replicas(Model& model);

  // Around each run of a unit, for weights that are sharded. On a GPU, those of the next unit travel while this one
  // computes. A CPU has no idle engine to do that, and so saves the memory.
  void gather_weights(int64_t unit, std::optional<int64_t> next_unit);
  void release_weights(int64_t unit);

  // After a unit's backward pass. If no other is expected before the update, its gradients start to travel, while the
  // units below it compute.
  void add_gradients(int64_t unit, bool last_before_update);

  // Waits for the gradients that are travelling.
  void finish_transfers();

  // Reduces all that has been added. Every trained parameter then has the `gradient` of its shard, which goes on adding
  // up until it is reset.
  void finish_reducing();

  // After the optimizer has updated the shards.
  void share_updates();

 private:
  using Bucket = std::vector<Parameter*>;
  struct Transfer {
    const Bucket* bucket;
    Tensor received;
    Pending pending;
  };

  struct Fetch {
    int64_t unit;
    std::vector<Gathering> buckets;
  };

  Fetch start_fetch(int64_t unit) const;
  void start_reducing(const Bucket& bucket);
  void finish_oldest_transfer();

  // By unit. A tied parameter's gradient is whole only when the step ends, so those come after the last unit.
  std::vector<std::vector<Bucket>> trained_;
  std::vector<std::vector<Bucket>> sharded_weights_;
  std::set<const Bucket*> unreduced_;
  std::deque<Transfer> transfers_;
  std::optional<Fetch> ahead_;
};

}  // namespace gloam
