// The top-k choices of one step, by token of the batch and so independent of the layout.
//
// Rounding turns near ties, after which two correct runs have different gradients. So `verify` records the choices of
// the run under test, replays them in the plain one, and checks apart that each is a top-k of the plain run's scores.
#pragma once

#include "engine/executor.h"

namespace gloam {

// Tensors are [batch tokens, k], and undefined where a layer has no such choice.
using ChoiceBook = std::vector<Choices>;

class ChoiceRecorder final : public ChoiceObserver {
 public:
  ChoiceRecorder(int64_t layers, int64_t tokens) : book_(layers), tokens_(tokens) {}

  Choices before(int64_t layer, const PackedPass& packed) override;
  void after(int64_t layer, const PackedPass& packed, const Choices& choices) override;

  // Joins what all ranks have recorded.
  ChoiceBook finish(const Group& all_ranks);

 private:
  ChoiceBook book_;
  int64_t tokens_;
};

// For one rank, with one sample in each pass.
class ChoiceReplayer final : public ChoiceObserver {
 public:
  explicit ChoiceReplayer(const ChoiceBook& book) : book_(&book), regrets_(book.size()) {}

  Choices before(int64_t layer, const PackedPass& packed) override;
  void after(int64_t layer, const PackedPass& packed, const Choices& choices) override;

  // The worst of each layer.
  const std::vector<double>& regrets() const { return regrets_; }

 private:
  const ChoiceBook* book_;
  std::vector<double> regrets_;
};

}  // namespace gloam
