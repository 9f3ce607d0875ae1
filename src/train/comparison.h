// Judging tensors against the right ones, and saying what is wrong in words that point at the cause.
#pragma once

#include <map>

#include "model/parameter.h"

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

  bool wrong() const { return dead || !(error <= tolerance); }
};

// `noisy` differs from `right` by rounding alone, of the size that `found` is allowed.
std::vector<Finding> compare_gradients(const std::vector<const Parameter*>& parameters, const NamedTensors& found,
                                       const NamedTensors& right, const NamedTensors& noisy);

// Both updates are of the weights `before`, by the same gradient.
std::vector<Finding> compare_updates(const NamedTensors& before, const NamedTensors& found, const NamedTensors& right);

}  // namespace gloam
