// Judging tensors against the right ones, and saying what is wrong in words that point at the cause.
#pragma once

#include <map>

#include "tasks/coverage.h"

namespace gloam {

using NamedTensors = std::map<std::string, Tensor>;

// One tensor, or one band of its rows. Errors are relative to the norm of the right tensor.
struct Finding {
  std::string name;
  std::string kind;
  double error;
  double noise;  // how far rounding alone moves it
  double tolerance = 0;
  std::string symptom{};  // what it looks like, if it turns out to be wrong
  bool dead = false;      // it is zero in both runs, and ought not to be
  bool untaught = false;  // it is zero in the plain run for want of longer samples, so nothing can be said of it

  bool wrong() const { return dead || !(error <= tolerance); }
};

// They have no noise yet.
std::vector<Finding> compare_gradients(const std::vector<const Parameter*>& parameters, const NamedTensors& found,
                                       const NamedTensors& right, const Coverage& coverage);

// `rounding` is the absolute error that the number's terms bring with them, however small their sum is.
Finding compare_numbers(const std::string& name, double found, double right, double rounding = 0);

// Widens each finding's noise and tolerance to cover its counterpart in `draw`: the findings of a run that differs from
// the right one by rounding alone.
void allow_for_noise(std::vector<Finding>& findings, const std::vector<Finding>& draw);

// Both updates are of the weights `before`, by the same gradient.
std::vector<Finding> compare_updates(const NamedTensors& before, const NamedTensors& found, const NamedTensors& right);

}  // namespace gloam
