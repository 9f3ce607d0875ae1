// The sets that a run evaluates on between its steps.
#pragma once

#include "methods/method.h"
#include "tasks/job.h"

namespace gloam {

class Validation {
 public:
  struct Score {
    std::string set;
    Json metrics;                       // the method's
    std::optional<double> objective{};  // for a run that cannot be ranked by those
  };

  // The held-out share, and then the named sets. All are read now, so that a bad row does not wait for a late step.
  Validation(const LossTerms& losses, Job& job, World& world);

  bool empty() const { return sets_.empty(); }

  // Of the first set, which decides what is best, and of the loss that does.
  std::string fingerprint() const;

  // A reference scores each set once. So after the first call, the engine may be one with other starting values.
  std::vector<Score> score(Method& method, Engine& engine, Moment moment);
  bool has_scored() const { return has_scored_; }

  // Returns what the first set's score is ranked by, of which less is better. That is the method's measure, unless only
  // indexers or the MTP block train: then it is their own loss, which is measured and added to the score.
  double rank(Score& first, const Method& method, Engine& engine) const;

 private:
  struct Set {
    std::string name;
    Dataset dataset;
    Tensors of_reference{};  // its log-probabilities, in the order in which the method asks for them
  };

  std::vector<Set> sets_;
  std::optional<LossTerms> ranked_by_;  // nothing for the method's measure
  bool has_scored_ = false;
};

}  // namespace gloam
