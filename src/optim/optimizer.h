// Optimizers. Each updates the float32 shards of its parameters from their gradients, and keeps its state for those
// shards alone.
#pragma once

#include "model/parameter.h"

namespace gloam {

enum class Algorithm : uint8_t { kAdamW, kSgd };

struct OptimizerSettings {
  Algorithm algorithm;
  double beta1;
  double beta2;
  double epsilon;
  double weight_decay;  // for tensors of two or more dimensions
};

class Optimizer {
 public:
  Optimizer(const OptimizerSettings& settings, std::vector<Parameter*> parameters);

  // `update` counts from 1. Every gradient is multiplied by `clip` first.
  void step(int64_t update, double rate, double clip);

  // The kinds of state that each parameter has, and this rank's shard of one. That is undefined if it holds none.
  std::vector<std::string> state_names() const;
  Tensor state(const Parameter& parameter, size_t kind) const;

 private:
  OptimizerSettings settings_;
  std::vector<Parameter*> parameters_;
  std::unordered_map<const Parameter*, Tensors> states_;
};

// The norm of the whole gradient, in which every element counts once however many ranks hold it.
double gradient_norm(const std::vector<Parameter*>& parameters, const Group& all_ranks);

// The factor that brings a gradient of this norm within `most`, as torch's clip_grad_norm_ does. 0 turns it off.
double clip_factor(double norm, double most);

}  // namespace gloam
