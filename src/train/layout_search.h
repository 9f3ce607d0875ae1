// Finding the layouts on which a run fits.
#pragma once

#include "train/estimate.h"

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

  // Mapped weights need not fit: the kernel reads them again.
  std::optional<Shortage> shortage(const Layout& layout, const Estimate& estimate) const;
  bool holds(const Layout& layout, const Estimate& estimate) const { return !shortage(layout, estimate); }
};

// --recompute auto keeps the activations if they fit with room to spare. It never nests, since that changes the order
// of sums, and a run's bits would then depend on the free memory.
Recompute settled_recompute(const Estimator& estimator, Layout layout, const Capacity& capacity);

// Which of a layout's choices are open. The user has made the others.
struct Freedom {
  bool tensor, context, pipeline, expert, zero, recompute, offload;
};

struct Candidate {
  Layout layout;
  Estimate estimate;
};

struct SearchResult {
  std::vector<Candidate> fitting;     // the fastest first, and one for each mesh
  std::optional<Candidate> smallest;  // of all that were tried
};

SearchResult search_layouts(const Estimator& estimator, const Layout& asked, const Freedom& open,
                            const Capacity& capacity);

// The options of `gloam train` that give the layout.
std::string layout_flags(const Layout& layout);

}  // namespace gloam
