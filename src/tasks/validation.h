// The sets that a run evaluates on between its steps.
#pragma once

#include "tasks/evaluate.h"
#include "tasks/job.h"

namespace gloam {

class Validation {
 public:
  struct Score {
    std::string set;
    Evaluation result;
    std::optional<double> objective{};  // for a run that cannot be ranked by `result`
  };

  // The held-out share, and then the named sets. All are read now, so that a bad row does not wait for a late step.
  Validation(const DataSettings& settings, const LossTerms& losses, Job& job, World& world);

  bool empty() const { return sets_.empty(); }

  // Of the first set, which decides what is best, and of the loss that does.
  std::string fingerprint() const;

  std::vector<Score> score(Engine& engine) const;

  // Returns what the first set's score is ranked by. That is its loss, unless only indexers or the MTP block train:
  // then it is their own, which is measured and added to the score.
  double rank(Score& first, Engine& engine) const;

 private:
  std::vector<std::pair<std::string, Dataset>> sets_;
  std::optional<LossTerms> ranked_by_;  // nothing for the language loss
};

}  // namespace gloam
