// A config's quantization_config: what it says of the tensors, and what it must say of those that gloam writes. The
// makers' own FP8 form has more in formats/fp8_form.h.
#pragma once

#include <span>

#include "formats/config.h"
#include "formats/schemes.h"

namespace gloam {

// It refuses a scheme that gloam does not read. `config` is the whole config.json, here and below.
SchemeHints read_scheme_hints(const Config& config);

// The extent of the blocks in the makers' FP8 form, or nothing for any other.
std::optional<BlockSize> read_block_size(const Config& config);

// Early ModelOpt checkpoints have theirs in a file beside the config.
Config with_quantization_of(const fs::path& folder, Config config);

// Gives each matrix the scheme that the config's lists of modules give it. For all but the makers' FP8.
void quantize_as_listed(const Config& config, std::span<TensorInfo> tensors);

void erase_quantization(Json& config);

// For tensors of which some have been given one scheme of compressed-tensors.
void describe_quantized(Json& config, std::span<const TensorInfo> tensors);

// Adds matrices to those that loaders take as they are.
void describe_widened(Json& config, const std::vector<std::string>& weights);

}  // namespace gloam
