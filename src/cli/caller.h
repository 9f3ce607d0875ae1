// The Python process that has started this program, if one has: see python/gloam/program.py. It names itself in
// GLOAM_CALLER, and stdin is then a socket on which it exchanges lines of JSON with rank 0.
#pragma once

#include <optional>

#include "base/line_socket.h"

namespace gloam::cli {

std::optional<LineSocket> find_caller();

// Once the caller has gone, this process gets SIGTERM, on which a training run saves and stops.
void end_with_caller();

}  // namespace gloam::cli
