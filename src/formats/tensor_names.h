// Checkpoints under the names that transformers has in memory, as `save_original_format=False` writes them.
#pragma once

#include "formats/config.h"
#include "formats/safetensors.h"

namespace gloam {

// The tensors under the names of the published checkpoints. What transformers has stacked or joined is cut into views,
// so nothing is read. `config` is the whole config.json.
MappedTensors with_published_names(MappedTensors tensors, const Config& config);

// A whole tensor under another name.
MappedTensor aliased(const MappedTensor& tensor, const std::string& name);

}  // namespace gloam
