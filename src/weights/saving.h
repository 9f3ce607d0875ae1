// Writing adapters and other sets of tensors, tensor by tensor. All ranks write their own shards into the same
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

// The model's factors in `type`, after the other tensors that the adapter holds.
void write_adapter(const fs::path& folder, const Model& model, const LoraConfig& config, std::vector<Outgoing> tensors,
                   at::ScalarType type, World& world);

}  // namespace gloam
