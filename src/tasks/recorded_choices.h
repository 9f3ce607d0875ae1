// The top-k choices of one step, by token of the batch and so independent of the layout.
//
// Rounding turns near ties, after which two correct runs have different gradients. So `verify` records the choices of
// the run under test, replays them in the plain one, and checks apart that each is a top-k of the plain run's scores.
#pragma once

#include "engine/executor.h"

namespace gloam {

// Tensors are [batch tokens, k], and undefined where a layer has no such choice.
using RecordedChoices = std::vector<Choices>;

class ChoiceRecorder final : public ChoiceObserver {
 public:
  ChoiceRecorder(int64_t layers, int64_t tokens) : choices_(layers), tokens_(tokens) {}

  Choices before(int64_t layer, const LabelledMicroBatch& packed) override;
  void after(int64_t layer, const LabelledMicroBatch& packed, const Choices& choices) override;

  // Joins what all ranks have recorded.
  RecordedChoices finish(const Group& all_ranks);

 private:
  RecordedChoices choices_;
  int64_t tokens_;
};

// For one rank, with one sample in each micro-batch.
class ChoiceReplayer final : public ChoiceObserver {
 public:
  explicit ChoiceReplayer(const RecordedChoices& choices) : choices_(&choices), regrets_(choices.size()) {}

  Choices before(int64_t layer, const LabelledMicroBatch& packed) override;
  void after(int64_t layer, const LabelledMicroBatch& packed, const Choices& choices) override;

  // The worst of each layer.
  const std::vector<double>& regrets() const { return regrets_; }

 private:
  const RecordedChoices* choices_;
  std::vector<double> regrets_;
};

}  // namespace gloam
