// A run resumes as it began, whatever its command leaves out and whatever the defaults have since become.
#pragma once

#include "cli/options.h"
#include "parallel/world.h"

namespace gloam::cli {

// Those that are no part of a run's identity, so that a later command may change them. They last until one does.
Json lasting_options(const Options& options);

// Of a run's record, by name, with null for those that had no value.
Json defining_options(const Json& record);
// The same for the lasting ones, from the run's folder. Null if that does not have them.
Json recorded_lasting_options(const fs::path& folder);

// Whether a recorded --model or --adapter names a checkpoint that is no longer there.
bool is_lost_checkpoint(const Json& input);

// Gives `options` those of `values` that it leaves out, and names the unusual ones as those of `whose`.
void fill_in(Options& options, const Json& values, const std::string& whose);

// Under --resume, adds the options that the run in --output-dir had and the command leaves out, and refuses one that
// would change what the run trains. Options that belong to one start, such as the layout, are not taken over.
// A run that has not begun takes them from its --continue-from.
Options with_those_of_earlier_run(Options options, World& world);

}  // namespace gloam::cli
