// A run resumes as it began, whatever its command leaves out and whatever the defaults have since become.
#pragma once

#include "cli/options.h"
#include "parallel/world.h"

namespace gloam::cli {

// Under --resume, adds the options that the run in --output-dir had and the command leaves out, and refuses one that
// would change what the run trains. Options that belong to one start, such as the layout, are not taken over.
Options with_those_of_resumed_run(Options options, World& world);

}  // namespace gloam::cli
