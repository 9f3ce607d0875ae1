// Writing adapters and Hugging Face checkpoints, tensor by tensor. All ranks write their own shards into the same
// files side by side, so the result does not depend on the layout, and no rank ever holds more than it trains.
#pragma once

#include "formats/peft.h"
#include "model/model.h"

namespace gloam {

inline constexpr int64_t kDefaultShardBytes = 5'000'000'000;

// A tensor to write, and how this rank writes its part of it.
struct Outgoing {
  TensorInfo info;
  std::function<void(TensorFileWriter&)> write;
};

// A tensor with a parameter's placement, of which this rank has `shard`.
Outgoing sharded_tensor(const TensorInfo& info, const Parameter& like, const Tensor& shard);

// The folder must exist.
void write_tensors(const fs::path& folder, const std::string& stem, const std::vector<Outgoing>& tensors, World& world,
                   int64_t most_shard_bytes = INT64_MAX);

void write_adapter(const fs::path& folder, const Model& model, const LoraConfig& config, at::ScalarType type,
                   World& world);

class CheckpointWriter {
 public:
  // With no `type`, each tensor is saved as it came, or in bfloat16 if it came as FP8 and has changed.
  CheckpointWriter(Json config, std::optional<at::ScalarType> type, World& world);

  void add_unchanged(const Weights& source, const TensorInfo& original);
  // `values` gives the whole tensor, and runs on one rank.
  void add_computed(const TensorInfo& original, std::function<Tensor()> values);
  void add_trained(const TensorInfo& original, const Parameter& parameter, std::optional<at::ScalarType> exact_type);

  // Also writes the config, and copies the tokenizer's files from `text_folder`.
  void write(const fs::path& folder, const fs::path& text_folder, int64_t most_shard_bytes = kDefaultShardBytes);

 private:
  TensorInfo plan(const TensorInfo& original, bool changed, std::optional<at::ScalarType> exact_type = std::nullopt);
  void add_whole(const TensorInfo& info, std::function<Tensor()> values, std::function<void()> afterwards = nullptr);
  void describe_precision();

  Json config_;
  std::optional<at::ScalarType> type_;
  World* world_;
  std::vector<Outgoing> tensors_;
  std::vector<std::string> dequantized_;  // modules that came as FP8 and go as something else
  bool any_fp8_ = false;
};

}  // namespace gloam
