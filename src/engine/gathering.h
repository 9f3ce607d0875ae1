// Fills the slices of some parameters from the shards of all their replicas, in a few launches however many they are.
#pragma once

#include "model/parameter.h"

namespace gloam {

class Gathering {
 public:
  // Starts the exchanges. The parameters have the same replicas, and each has one contiguous slice, which may hold its
  // shard.
  Gathering(const std::vector<Parameter*>& parameters, Tensors slices);

  // Returns the slices, whole.
  Tensors finish() &&;

 private:
  Tensors slices_;
  Tensor packed_;   // bytes: the small shards of the first replica, then those of the second, and so on
  Tensors places_;  // bytes: where each of those belongs
  std::vector<Pending> exchanges_;
};

}  // namespace gloam
