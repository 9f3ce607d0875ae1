// Optimizers. Each updates the float32 shards of its parameters from their gradients, and keeps its state for those
// shards alone.
#pragma once

#include "optim/muon.h"

namespace gloam {

enum class Algorithm : uint8_t { kAdamW, kSgd, kMuon };

struct OptimizerSettings {
  Algorithm algorithm = Algorithm::kAdamW;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double epsilon = 1e-8;
  double weight_decay = 0;  // for tensors of two or more dimensions
  bool muon_split = true;
  double muon_momentum = 0.95;
};

// The kinds of state that a trained parameter has. Each is float32, and of the parameter's shape.
std::vector<std::string> state_names(const OptimizerSettings& settings, const Parameter& parameter);

class Optimizer {
 public:
  // All ranks construct it, and step it, together. For `offloads_state`, see optim/offloaded_state.h.
  Optimizer(const OptimizerSettings& settings, const std::vector<Parameter*>& parameters, const Mesh& mesh,
            bool offloads_state);

  // `update` counts from 1. Every gradient is multiplied by `clip` first.
  void step(const ops::Backend& backend, int64_t update, double rate, double clip);

  // For a parameter whose state is younger than the run, so that AdamW corrects its bias as at a start.
  void set_missed_updates(const Parameter& parameter, int64_t count);

  const OptimizerSettings& settings() const { return settings_; }

  // This rank's shard of one of the parameter's `state_names`. It is undefined if the rank holds none.
  Tensor state(const Parameter& parameter, size_t kind) const;

 private:
  // Rows of shards that are updated by one call.
  struct Batch {
    double decay;
    std::vector<std::pair<const Parameter*, Range>> parts;
  };

  void form_batches(const std::vector<Parameter*>& parameters);
  void step_adamw(const Batch& batch, const Tensors& weights, const Tensors& gradients, const Tensors& counts,
                  double rate, double clip) const;

  OptimizerSettings settings_;
  bool offloads_state_;
  std::vector<Batch> batches_;  // of those that Muon does not take
  Muon muon_;
  std::unordered_map<const Parameter*, Tensors> states_;
  std::unordered_map<const Parameter*, int64_t> missed_updates_;
};

// The norm of the whole gradient, in which every element counts once however many ranks hold it.
double gradient_norm(const std::vector<Parameter*>& parameters, const Group& all_ranks);

// The factor that brings a gradient of this norm within `most`, as torch's clip_grad_norm_ does. 0 turns it off.
double clip_factor(double norm, double most);

}  // namespace gloam
