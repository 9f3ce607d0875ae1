// Changing how far a model reaches, in its config.json.
#pragma once

#include "formats/config.h"

namespace gloam {

// What --rope-theta and --rope-scaling replace.
struct RopeChange {
  std::optional<double> theta{};
  Json scaling{};  // in transformers' form, or null

  bool empty() const { return !theta && scaling.is_null(); }
  RopeChange over(const RopeChange& earlier) const {
    return {theta ? theta : earlier.theta, scaling.is_null() ? earlier.scaling : scaling};
  }
};

// In the spelling that the config has. A scaling extends max_position_embeddings by its factor.
Config with_rope(const Config& file_config, const RopeChange& change);

// Raises max_position_embeddings to `length`, if it is less, and leaves the angles as they are.
void extend_context(Json& file_config, int64_t length);

// The change that an adapter was trained with. PEFT's config has no place for it, so it is in a file of its own.
RopeChange read_adapters_rope(const fs::path& adapter);
void write_adapters_rope(const fs::path& adapter, const RopeChange& change);

}  // namespace gloam
