// IndexShare: a letter for each layer. An F layer runs its own indexer, and an S layer shares the last F layer's
// choice.
#pragma once

#include <optional>

#include "formats/config.h"

namespace gloam {

// The pattern of the first `layers` layers: `chosen`, or else the config's. A config may spell it as indexer_types, as
// index_topk_pattern, or as index_topk_freq with index_skip_topk_offset, and transformers prefers them in that order.
std::string read_index_pattern(const Config& config, int64_t layers, const std::optional<std::string>& chosen);

// Refuses a config whose two spellings differ, since programs differ in which they read.
void require_one_index_pattern(const Config& config);

// Records a pattern in both spellings, and removes a frequency that contradicts it.
void write_index_pattern(Json& config, const std::string& pattern);

// The pattern that an adapter was trained with, if that was not its base's own. PEFT's config has no place for it, so
// it is in a file of its own.
std::optional<std::string> read_adapters_pattern(const fs::path& adapter);
void write_adapters_pattern(const fs::path& adapter, const std::string& pattern);

}  // namespace gloam
