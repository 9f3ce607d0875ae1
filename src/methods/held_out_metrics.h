// What a set says about a model under SFT.
#pragma once

#include "methods/scoring.h"

namespace gloam {

// Its loss, which may not be finite, as a whole, by its datasets and by position. While indexers or the MTP block
// train, also their losses and recalls.
Json held_out_metrics(const Dataset& dataset, Engine& engine);

}  // namespace gloam
