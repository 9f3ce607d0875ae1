// Weights as tensor cores take them, which is in bfloat16.
#pragma once

#include <functional>
#include <map>

#include "ops/weight.h"

namespace gloam::ops {

// A matrix with contiguous rows. Codes are decoded in float32, and rounded once.
Tensor to_bfloat16(const Stored& matrix);

// Some members of a stack, ascending: [members], int32, on the host and on the device.
struct Members {
  at::IntArrayRef listed;
  Tensor on_device;

  bool are_consecutive() const { return listed.back() - listed.front() + 1 == std::ssize(listed); }
};

// The same for members of a stack of `count` matrices. out: [members, rows, columns].
void to_bfloat16(const Stored& stack, int64_t count, const Members& members, const Tensor& out);

// Adapters' factors, rounded once for as long as they do not change.
class FactorCache {
 public:
  // What `round` makes of the factors of these weights, of which some are adapted. Without a cache it is made anew.
  static Tensors recall(FactorCache* cache, const std::vector<Weight>& weights, const std::function<Tensors()>& round);

  void clear() { rounded_.clear(); }

 private:
  // Weights are known by their B, since NoRA makes a new A for each use.
  std::map<std::vector<const void*>, Tensors> rounded_;
};

}  // namespace gloam::ops
