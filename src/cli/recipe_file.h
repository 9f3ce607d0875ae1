// From a recipe's bytes, as any editor saves them, to its YAML mapping.
#pragma once

#include <yaml-cpp/yaml.h>

#include "base/files.h"

namespace gloam::cli {

// A file that is too large for a recipe is a UsageError.
std::string read_recipe_bytes(const fs::path& file);

bool is_named_as_recipe(const fs::path& file);

// Anything but one mapping is a UsageError.
YAML::Node load_recipe(const fs::path& file);

}  // namespace gloam::cli
