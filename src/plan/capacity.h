// The memory that a layout may use, and the choices that follow from it: recomputation and the size of a micro-batch.
#pragma once

#include "plan/estimate.h"

namespace gloam {

struct Shortage {
  std::string_view place;  // "a GPU"
  double needed;
  double at_hand;
};

// The bytes at hand.
struct Capacity {
  double device;               // of one rank
  std::optional<double> host;  // of a machine with GPUs

  std::optional<Shortage> shortage(const Layout& layout, const Estimate& estimate) const;
  bool holds(const Layout& layout, const Estimate& estimate) const { return !shortage(layout, estimate); }
};

// On a rank's device. Mapped weights need not fit: the kernel reads them again.
double needed_bytes(const Layout& layout, const Estimate& estimate);

// The layout's settings for training, with --recompute auto resolved, and on a GPU the size of a micro-batch. If that
// size is open too, each kind of recomputation gets the longest micro-batch that fits, and the cheapest pair wins. If
// not, `auto` keeps the activations where they fit with room to spare. It never nests, since that changes the order of
// sums, and a run's bits would then depend on the memory. If there is still room, a CPU keeps attention's scores too. A
// run that may offload does so only if it would not fit otherwise, and then in the fastest way.
ExecutionSettings settled_for_training(const Estimator& given, Layout layout, const Capacity& capacity);

// The size of a micro-batch that only runs forward, on a GPU.
int64_t scoring_micro_batch_tokens(const Estimator& estimator, Layout layout, const Capacity& capacity);

}  // namespace gloam
