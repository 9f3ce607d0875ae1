// Which of a model's tensors train, and on what.
#pragma once

#include "objectives/loss_terms.h"
#include "optim/qk_clip.h"
#include "weights/whole_modules.h"

namespace gloam {

enum class Tuner : uint8_t { kNone, kLora, kFull, kIndexer };

// When the columns of an adapter's A are scaled to length 1.
enum class Nora : uint8_t { kOff, kAtStart, kAlways };

// A stored adapter has its own values, which these may only confirm. Its dropout alone can be overridden.
struct TuningSettings {
  Tuner tuner = Tuner::kNone;
  std::optional<int64_t> rank{};
  std::optional<double> alpha{};
  std::vector<std::string> targets{};
  std::vector<std::string> whole_modules{};
  std::vector<std::string> train_only{};  // patterns: see base/name_pattern.h
  std::vector<std::string> freeze{};
  std::optional<double> dropout{};
  bool rank_stabilised = false;  // rsLoRA, whose scale is alpha over the root of the rank
  uint64_t seed = 0;
  Nora nora = Nora::kOff;
  LossTerms losses{};
  std::optional<QkClipSettings> qk_clip{};
  double router_bias_rate = 0;

  // For a new adapter.
  int64_t new_rank() const { return rank.value_or(16); }
  double new_alpha() const { return alpha.value_or((nora == Nora::kOff ? 2 : 1) * static_cast<double>(new_rank())); }
  std::vector<std::string> new_targets() const {
    return targets.empty() ? std::vector<std::string>{"served"} : targets;
  }
};

// For a run that starts without --adapter.
LoraConfig new_adapter_config(Model& model, const TuningSettings& tuning, const std::string& base_model);

// Marks the parameters that a run changes, and refuses options that no layer can act on. It comes after any factors
// have been declared, and before the base has values. `whole` is what the adapter holds beside its factors.
void choose_what_trains(Model& model, const TuningSettings& tuning, std::span<const WholeTensor> whole);

// For a model whose adapter has its values. All ranks call it together.
void apply_nora(Model& model, Nora nora);

}  // namespace gloam
