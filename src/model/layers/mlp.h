// down(silu(gate(x)) * up(x)), with its channels split by tensor parallel.
#pragma once

#include "model/block.h"
#include "model/projection.h"

namespace gloam {

struct MlpShape {
  int64_t hidden;
  int64_t width;
  double swiglu_limit = INFINITY;  // see ops::swiglu
  bool bias = false;
};

class Mlp final : public Block {
 public:
  Mlp(const Scope& scope, const MlpShape& shape);

  State forward(const State& input, const MicroBatch& micro_batch, Choices& choices) const override;
  std::string kind() const override { return "a dense MLP"; }
  Footprint footprint(const MicroBatchShape& micro_batch) const override;

 private:
  MlpShape shape_;
  const Projection* gate_;
  const Projection* up_;
  const Projection* down_;
};

// One whose gate and up-projection are the two halves of a matrix. That stays whole on every tensor-parallel rank.
class StackedMlp final : public Block {
 public:
  StackedMlp(const Scope& scope, int64_t hidden, int64_t width);

  State forward(const State& input, const MicroBatch& micro_batch, Choices& choices) const override;
  std::string kind() const override { return "a dense MLP"; }
  Footprint footprint(const MicroBatchShape& micro_batch) const override;

 private:
  int64_t hidden_;
  int64_t width_;
  Range own_channels_;
  const Projection* gate_and_up_;
  const Projection* down_;
};

// An MLP whose output each token weighs by a gate of its own.
class GatedMlp final : public Block {
 public:
  // The gate is the module `name` with "_gate" added.
  GatedMlp(const Scope& scope, const std::string& name, const MlpShape& shape);

  State forward(const State& input, const MicroBatch& micro_batch, Choices& choices) const override;
  std::string kind() const override { return mlp_.kind(); }
  Footprint footprint(const MicroBatchShape& micro_batch) const override;

 private:
  Mlp mlp_;
  const Projection* gate_;
};

}  // namespace gloam
