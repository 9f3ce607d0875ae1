// Finding the layouts on which a run fits.
#pragma once

#include "plan/capacity.h"

namespace gloam {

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
