// Gated DeltaNet: linear attention by the delta rule, with one decay for each head. A group of value heads shares its
// queries and keys.
#pragma once

#include "formats/config.h"
#include "model/block.h"
#include "model/layers/norm.h"
#include "model/projection.h"

namespace gloam {

// Tensor parallel keeps each group on one rank. in_proj_qkv and the convolution stack the queries, keys and values of
// all heads, so they stay whole, and each rank computes the rows that it needs.
class DeltaNet final : public Block {
 public:
  DeltaNet(const Scope& scope, const Config& config, double norm_epsilon);

  State forward(const State& input, const MicroBatch& micro_batch, Choices& choices) const override;
  std::string kind() const override { return "linear attention"; }
  Footprint footprint(const MicroBatchShape& micro_batch) const override;

 private:
  // [rows, hidden], summed over this rank's heads.
  Tensor recur(const Tensor& x, const MicroBatch& micro_batch) const;

  int64_t key_heads_;
  int64_t heads_;
  int64_t key_width_;
  int64_t value_width_;
  std::vector<Range> own_channels_;  // of the stack: this rank's queries, keys and values
  const Projection* input_ = nullptr;
  const Parameter* filter_ = nullptr;
  const Projection* gate_ = nullptr;
  const Projection* beta_ = nullptr;
  const Projection* step_ = nullptr;
  const Parameter* step_bias_ = nullptr;
  const Parameter* log_rates_ = nullptr;
  RmsNorm output_norm_;
  const Projection* output_ = nullptr;
};

}  // namespace gloam
