// The sets that a run evaluates on between its steps.
#pragma once

#include "train/evaluate.h"
#include "train/job.h"

namespace gloam {

class Validation {
 public:
  struct Score {
    std::string set;
    Evaluation result;
  };

  // The held-out share, and then the named sets. All are read now, so that a bad row does not wait for a late step.
  Validation(const DataSettings& settings, Job& job, World& world);

  bool empty() const { return sets_.empty(); }

  // Of the first set, which decides what is best.
  std::string fingerprint() const;

  std::vector<Score> score(Stepper& stepper, const Mesh& mesh, int64_t pass_tokens) const;

 private:
  std::vector<std::pair<std::string, Dataset>> sets_;
};

}  // namespace gloam
