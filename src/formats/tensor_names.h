// Tensors whose names or shapes in a checkpoint are not gloam's, which has the published names and single experts.
// `save_original_format=False` writes those that transformers has in memory.
#pragma once

#include "formats/config.h"
#include "formats/safetensors.h"

namespace gloam {

// The tensors under the names of the published checkpoints. What transformers has stacked or joined is cut into views,
// so nothing is read. `config` is the whole config.json.
MappedTensors with_published_names(MappedTensors tensors, const Config& config);

// Granite's experts are published as stacks, and no loader takes them one by one.
struct Restacked {
  struct Piece {
    TensorInfo info;  // with the type of its stack
    std::string stack;
    int64_t offset;  // in bytes
  };

  std::vector<TensorInfo> tensors;  // as the files hold them
  std::vector<Piece> pieces;
};
Restacked restacked(const std::vector<TensorInfo>& tensors);

// A whole tensor under another name.
MappedTensor aliased(const MappedTensor& tensor, const std::string& name);

}  // namespace gloam
