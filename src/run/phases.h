// The first step of a run that goes on from another one's checkpoint.
#pragma once

#include "run/checkpoints.h"

namespace gloam {

// The checkpoint's place in the data, as far as it holds for a run with this `identity`.
DataPlace place_to_continue(const Continuation& from, const Json& identity);

// Gives the engine the checkpoint's weights and optimizer state, and tells the user what came over and what changed.
// It refuses inputs on which the result would not be the checkpoint's model. `identity` has the former keys too.
TrainerState continue_from(const Continuation& from, const Json& identity, Engine& engine, World& world);

}  // namespace gloam
