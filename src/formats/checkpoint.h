// A Hugging Face checkpoint folder, read as it is published.
#pragma once

#include <optional>

#include "formats/quantization_config.h"
#include "formats/tensor_files.h"

namespace gloam {

Config read_model_config(const fs::path& folder);

// The part that describes the language model. A multimodal config nests it, but says itself whether the head is tied.
Config text_config(const Config& config);

enum class ByteSample : uint8_t {
  kStrides,  // through every tensor and its scales. A small model is read whole, and a large one at a few places each
  kStarts,   // of a few tensors, as runs of format 1 record it
};

// Named tensors in which the parts of each quantised matrix count as one.
class Weights {
 public:
  // `where` starts error messages.
  Weights(MappedTensors tensors, std::string where, const SchemeHints& hints = {});

  const std::string& where() const { return where_; }

  // In the order of their names.
  std::vector<TensorInfo> list() const;

  const TensorInfo* find(const std::string& name) const;
  Stored view(const std::string& name) const;
  Tensor view_part(const std::string& name) const { return tensors_.at(name).view(); }
  void release(const std::string& name) const;

  // Refuses a tensor that is missing, or is not a floating-point one of this shape.
  void check(const std::string& name, const Shape& shape) const;

  // Of the names, shapes and types, and of a sample of the bytes.
  uint64_t fingerprint(ByteSample sample) const;

 private:
  std::vector<const MappedTensor*> parts_of(const TensorInfo& tensor) const;

  MappedTensors tensors_;  // as the files have them
  std::string where_;
  std::map<std::string, TensorInfo> entries_;
};

Weights read_model_weights(const fs::path& folder, const Config& config, const TensorFilter& wanted = nullptr);

// The decoder layer that a tensor or a module belongs to.
std::optional<int64_t> layer_of(std::string_view name);

// Leaves out the tensors of later layers.
TensorFilter in_first_layers(std::optional<int64_t> layers);

}  // namespace gloam
