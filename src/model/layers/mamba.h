// The Mamba-2 mixer: a linear recurrence with one decay for each head, whose heads share their keys and queries by
// group.
#pragma once

#include "formats/config.h"
#include "model/block.h"
#include "model/projection.h"

namespace gloam {

// in_proj and the convolution stack rows that belong to single heads with rows that all heads share. Tensor parallel
// leaves them whole, and each rank computes the rows that its heads need. Their gradients are partial sums like any
// other.
class Mamba final : public Block {
 public:
  Mamba(const Scope& scope, const Config& config, double norm_epsilon);

  State forward(const State& input, const MicroBatch& micro_batch, Choices& choices) const override;
  std::string kind() const override { return "a Mamba layer"; }
  Footprint footprint(const MicroBatchShape& micro_batch) const override;

 private:
  // [rows, hidden], summed over this rank's heads.
  Tensor recur(const Tensor& x, const MicroBatch& micro_batch) const;

  Tensor convolve(const Tensor& x, Range channels, const MicroBatch& micro_batch, const void* owner) const;
  Tensor normalise(const Tensor& x) const;

  const Group* tensor_;
  int64_t heads_;
  int64_t channels_;
  int64_t head_width_;
  int64_t groups_;
  int64_t state_width_;
  double norm_epsilon_;
  std::pair<double, double> step_limits_;
  const Projection* input_ = nullptr;
  const Parameter* filter_ = nullptr;
  const Parameter* filter_bias_ = nullptr;
  const Parameter* step_bias_ = nullptr;
  const Parameter* log_rates_ = nullptr;
  const Parameter* skip_ = nullptr;
  const Parameter* norm_weight_ = nullptr;
  const Projection* output_ = nullptr;
};

}  // namespace gloam
