#pragma once

#include "weights/whole_modules.h"
#include "tasks/settings.h"

namespace gloam {

// For a run that starts without --adapter.
LoraConfig new_adapter_config(Model& model, const TuningSettings& tuning, const std::string& base_model);

// Marks the parameters that a run changes, and refuses options that no layer can act on. It comes after any factors
// have been declared, and before the base has values. `whole` is what the adapter holds beside its factors.
void choose_what_trains(Model& model, const TuningSettings& tuning, std::span<const WholeTensor> whole);

// For a model whose adapter has its values. All ranks call it together.
void apply_nora(Model& model, Nora nora);

}  // namespace gloam
