// The top-k choices of one step, by token of the batch and so independent of the layout.
//
// Rounding turns near ties, after which two correct runs have different gradients. So `verify` records the choices of
// the run under test, replays them in the plain one, and checks apart that each is a top-k of the plain run's scores.
#pragma once

#include "methods/scoring.h"

namespace gloam {

// Tensors are [batch tokens, k], and undefined where a layer has no such choice.
using RecordedChoices = std::vector<Choices>;

class ChoiceRecorder final : public ChoiceObserver {
 public:
  // `imposer` may make some of the choices.
  ChoiceRecorder(int64_t layers, int64_t tokens, ChoiceObserver* imposer)
      : choices_(layers), tokens_(tokens), imposer_(imposer) {}

  Choices before(int64_t layer, const LabelledMicroBatch& packed) override;
  void after(int64_t layer, const LabelledMicroBatch& packed, const Choices& choices) override;

  // Joins what all ranks have recorded.
  RecordedChoices finish(const Group& all_ranks);

 private:
  RecordedChoices choices_;
  int64_t tokens_;
  ChoiceObserver* imposer_;
};

// For one rank, with one sample in each micro-batch.
class ChoiceReplayer final : public ChoiceObserver {
 public:
  // Each layer's entry of `regrets` is raised to its worst.
  ChoiceReplayer(const RecordedChoices& choices, std::vector<double>& regrets)
      : choices_(&choices), regrets_(&regrets) {}

  Choices before(int64_t layer, const LabelledMicroBatch& packed) override;
  void after(int64_t layer, const LabelledMicroBatch& packed, const Choices& choices) override;

 private:
  const RecordedChoices* choices_;
  std::vector<double>* regrets_;
};

// All passes of a step, in their order: those that a method asks for, and last the backward pass.
using RecordedPasses = std::vector<RecordedChoices>;

class StepObserver : public Scorer {
 public:
  using Scorer::Scorer;

  Tensor logprobs(const Batch& batch, const LogprobsOptions& options) final;
  BatchMetrics backward(const Batch& batch, const Objective& objective, const BackwardOptions& options);

 protected:
  using Pass = std::function<void(ChoiceObserver* observer)>;

 private:
  virtual void observe(const Batch& batch, ChoiceObserver* imposer, const Pass& pass) = 0;
};

class StepRecorder final : public StepObserver {
 public:
  using StepObserver::StepObserver;

  const RecordedPasses& passes() const { return passes_; }

 private:
  void observe(const Batch& batch, ChoiceObserver* imposer, const Pass& pass) override;

  RecordedPasses passes_;
};

class StepReplayer final : public StepObserver {
 public:
  StepReplayer(Engine& engine, const RecordedPasses& passes)
      : StepObserver(engine), passes_(passes), regrets_(passes.back().size()) {}

  // The worst of each layer.
  const std::vector<double>& regrets() const { return regrets_; }

 private:
  void observe(const Batch& batch, ChoiceObserver* imposer, const Pass& pass) override;

  std::span<const RecordedChoices> passes_;  // that are still to come
  std::vector<double> regrets_;
};

}  // namespace gloam
