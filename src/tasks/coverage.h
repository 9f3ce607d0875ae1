// Which tensors a batch exercises. Short samples leave some gradients exactly zero in a sound model,
// and neither `verify` nor the guard for dead gradients may take that for a fault.
#pragma once

#include "data/batch.h"
#include "model/model.h"

namespace gloam {

class Coverage {
 public:
  Coverage(const Model& model, const Batch& batch);

  // Whether some token has a choice between keys, and a loss that depends on it, in the part that has this parameter.
  bool exercises(const Parameter& parameter) const { return count_for(parameter) > 0; }
  bool exercises_what_trains() const;  // any of it

  // Whether there are so many of those that a gradient of zero is no accident.
  bool surely_exercises(const Parameter& parameter) const;

 private:
  // Of such tokens.
  struct Counts {
    int64_t attention = 0;
    int64_t indexers = 0;
  };

  int64_t count_for(const Parameter& parameter) const;

  const Model* model_;
  Counts layers_;
  Counts mtp_;
};

}  // namespace gloam
