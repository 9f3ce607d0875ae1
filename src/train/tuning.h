#pragma once

#include "train/settings.h"

namespace gloam {

// Marks the model's own parameters that a run changes, and refuses options that no layer can act on.
void choose_what_trains(Model& model, const TuningSettings& tuning);

// For a model whose adapter has its values. All ranks call it together.
void apply_nora(Model& model, Nora nora);

}  // namespace gloam
