// Kimi delta attention (KDA): linear attention by the delta rule, with a decay for each key channel.
#pragma once

#include <array>

#include "model/block.h"
#include "model/layers/norm.h"
#include "model/projection.h"

namespace gloam {

struct DeltaShape {
  int64_t hidden;
  int64_t heads;
  int64_t width;  // of a head's keys and of its values
  int64_t taps;
  std::optional<double> least_log_decay;  // without it the gate is unbounded
  double norm_epsilon;
};

class DeltaAttention final : public Block {
 public:
  DeltaAttention(const Scope& scope, const DeltaShape& shape);

  State forward(const State& input, const MicroBatch& micro_batch, Choices& choices) const override;
  std::string kind() const override { return "linear attention"; }
  Footprint footprint(const MicroBatchShape& micro_batch) const override;

 private:
  // A projection with its short convolution.
  struct Branch {
    const Projection* projection;
    const Parameter* filter;
  };

  // Each is for a range of this rank's heads.
  Tensor log_decays(const Tensor& x, Range heads) const;
  Tensor gated_heads(const Tensor& x, Range heads, const MicroBatch& micro_batch) const;  // [rows, their channels]

  DeltaShape shape_;
  int64_t own_heads_;
  std::array<Branch, 3> branches_{};  // queries, keys and values
  const Projection* forget_down_ = nullptr;
  const Projection* forget_up_ = nullptr;
  const Parameter* forget_bias_ = nullptr;
  const Parameter* log_rates_ = nullptr;
  const Projection* beta_ = nullptr;
  const Projection* gate_down_ = nullptr;
  const Projection* gate_up_ = nullptr;
  RmsNorm output_norm_;
  const Projection* output_ = nullptr;
};

}  // namespace gloam
