// A Hugging Face checkpoint folder, read as it is published.
#pragma once

#include <optional>

#include "formats/config.h"
#include "formats/tensor_files.h"

namespace gloam {

inline constexpr const char* kScaleSuffix = "_scale_inv";

Config read_model_config(const fs::path& folder);

// The part that describes the language model. A multimodal config nests it, but says itself whether the head is tied.
Config text_config(const Config& config);

enum class ByteSample : uint8_t {
  kStrides,  // through every tensor and its scales. A small model is read whole, and a large one at a few places each
  kStarts,   // of a few tensors, as runs of format 1 record it
};

// Named tensors whose FP8 ones are paired with their scales.
class Weights {
 public:
  // `block` is needed if any tensor is FP8. `where` starts error messages.
  Weights(MappedTensors tensors, std::string where, std::optional<std::array<int64_t, 2>> block = std::nullopt);

  const std::string& where() const { return where_; }
  std::array<int64_t, 2> block() const { return block_; }

  // In the order of their names, and without the scales.
  std::vector<TensorInfo> list() const;

  const TensorInfo* find(const std::string& name) const;
  Stored view(const std::string& name) const;
  void release(const std::string& name) const { tensors_.at(name).release(); }

  // Refuses a tensor that is missing, or is not a floating-point one of this shape.
  void check(const std::string& name, const Shape& shape) const;

  // Of the names, shapes and types, and of a sample of the bytes.
  uint64_t fingerprint(ByteSample sample) const;

 private:
  MappedTensors tensors_;
  MappedTensors scales_;  // under the names of their weights
  std::string where_;
  std::array<int64_t, 2> block_;
};

Weights read_model_weights(const fs::path& folder, const Config& config, const TensorFilter& wanted = nullptr);

// The extent of the FP8 blocks, or nothing for a config with no quantization_config. Other schemes are refused.
std::optional<std::array<int64_t, 2>> read_block_size(const Config& config);

// The decoder layer that a tensor or a module belongs to.
std::optional<int64_t> layer_of(std::string_view name);

// Leaves out the tensors of later layers.
TensorFilter in_first_layers(std::optional<int64_t> layers);

}  // namespace gloam
