#include "inputs.h"

#include <cmath>

#include "base/text.h"

namespace gloam::test {

Tensor noise(const Shape& shape, at::ScalarType type, double deviation) {
  Shape padded = shape;
  padded.back() += 3;
  return at::full(padded, NAN, type).narrow(-1, 1, shape.back()).copy_(at::randn(shape).mul_(deviation));
}

int64_t Packing::queries() const { return runs.empty() ? 0 : runs.back().rows.end; }

int64_t Packing::keys() const {
  int64_t count = 0;
  for (const ops::Run& run : runs) count = std::max(count, run.first_key + run.reach());
  return count;
}

Packing whole_samples(const std::vector<int64_t>& lengths) {
  Packing packing{concat("samples of lengths [", join(lengths), "]"), {}};
  for (const int64_t length : lengths) {
    const int64_t row = packing.queries();
    packing.runs.push_back({.rows = {row, row + length}, .position = 0, .first_key = row});
  }
  return packing;
}

Packing end_of_sample(int64_t length, int64_t queries) {
  return {concat("the last ", queries, " queries of ", length), {{.rows = {0, queries}, .position = length - queries}}};
}

std::vector<Packing> awkward_packings(int64_t slots) {
  std::vector<Packing> packings;
  for (const int64_t length : Shape{1, 2, slots - 1, slots, slots + 1}) packings.push_back(whole_samples({length}));
  packings.push_back(whole_samples({3, 130, 1, 0, 65}));
  packings.push_back(end_of_sample(300, 70));
  packings.push_back({"three runs of one sample, around one of another",
                      {{.rows = {0, 20}, .position = 5, .first_key = 2},
                       {.rows = {20, 45}, .position = 180, .first_key = 2},
                       {.rows = {45, 52}, .position = 30, .first_key = 220},
                       {.rows = {52, 55}, .position = 90, .first_key = 2}}});
  packings.push_back(end_of_sample(9, 0));
  packings.push_back(whole_samples({}));
  return packings;
}

Tensor random_selection(const Packing& packing, int64_t slots) {
  const Tensor selection = at::full({packing.queries(), slots}, -1, at::kInt);
  for (const ops::Run& run : packing.runs) {
    for (int64_t row = run.rows.begin; row < run.rows.end; ++row) {
      const Tensor chosen = at::randperm(run.position_of(row) + 1).slice(0, 0, slots);
      selection[row].narrow(0, 0, chosen.size(0)).copy_(std::get<0>(chosen.sort()));
    }
  }
  return selection;
}

}  // namespace gloam::test
