// A run resumes as it began, whatever its command leaves out and whatever the defaults have since become.
#pragma once

#include "cli/options.h"
#include "parallel/world.h"

namespace gloam::cli {

// Those that are no part of a run's identity, so that a later command may change them. They last until one does.
Json lasting_options(const Options& options);

// Under --resume, adds the options that the run in --output-dir had and the command leaves out, and refuses one that
// would change what the run trains. Options that belong to one start, such as the layout, are not taken over.
Options with_those_of_resumed_run(Options options, World& world);

}  // namespace gloam::cli
