// Inputs that several suites share.
#pragma once

#include "ops/attention.h"

namespace gloam::test {

// Normal values, as a view into a larger tensor of NaN. Its rows are neither adjacent nor aligned, and a read beside
// them shows in the result.
Tensor noise(const Shape& shape, at::ScalarType type = at::kFloat, double deviation = 1);

// Which queries of a micro-batch see which keys.
struct Packing {
  std::string name;
  ops::Runs runs;

  int64_t queries() const;
  int64_t keys() const;
};

// Samples of these lengths, end to end.
Packing whole_samples(const std::vector<int64_t>& lengths);

// The last `queries` queries of one sample of `length` tokens.
Packing end_of_sample(int64_t length, int64_t queries);

// Lengths around `slots`, packed samples, the runs that context parallel makes, and no queries at all.
std::vector<Packing> awkward_packings(int64_t slots);

// Each query takes `slots` of the keys that it sees, or all if there are fewer.
Tensor random_selection(const Packing& packing, int64_t slots);

}  // namespace gloam::test
