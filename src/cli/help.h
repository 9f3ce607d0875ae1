#pragma once

#include "cli/commands.h"

namespace gloam::cli {

std::string overview();
std::string help_for(const Command& command);

}  // namespace gloam::cli
