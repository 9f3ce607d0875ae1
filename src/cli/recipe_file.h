// From a recipe's bytes, as any editor saves them, to its YAML mapping.
#pragma once

#include <yaml-cpp/yaml.h>

#include "base/files.h"

namespace gloam::cli {

// Anything but one mapping is a UsageError.
YAML::Node load_recipe(const fs::path& file);

}  // namespace gloam::cli
