// Random 4-bit matrices, in every way that one can lie in memory.
#pragma once

#include "tensor/stored.h"

namespace gloam::test {

// Each is [rows, 96], in groups of 32 or 16.
inline std::vector<Stored> every_kind_of_nibbles(int64_t rows) {
  const auto words = [](int64_t down, int64_t across) {
    return at::randint(INT32_MIN, INT32_MAX, {down, across}, at::kInt);
  };
  const auto scales = [](int64_t down, int64_t across, at::ScalarType type) {
    return (at::rand({down, across}) + 0.1).to(type);
  };
  std::vector<Stored> all;
  for (const bool divides : {false, true}) {
    all.push_back(Stored::nibbles(words(rows, 12), scales(rows, 6, at::kFloat8_e4m3fn), 16,
                                  {.floats = true, .divides = divides}));
    all.back().outer = at::full({1, 1}, 0.37);
  }
  all.push_back(Stored::nibbles(words(rows, 12), at::randint(120, 130, {rows, 3}, at::kByte), 32, {.floats = true}));
  all.push_back(Stored::nibbles(words(rows, 12), scales(rows, 1, at::kFloat), 96, {}));
  all.push_back(Stored::nibbles(words(rows, 12), scales(rows, 3, at::kBFloat16), 32, {}));
  all.back().zeros = words(rows / 8, 3);
  const kernels::NibbleFormat awq{.packs_outputs = true, .order = 0x73625140};
  all.push_back(Stored::nibbles(words(96, rows / 8).t(), scales(3, rows, at::kHalf).t(), 32, awq));
  all.push_back(Stored::nibbles(words(rows / 8, 96), scales(rows, 3, at::kHalf), 32, awq));
  all.push_back(Stored::nibbles(words(12, rows).t(), scales(3, rows, at::kHalf).t(), 32, {.zero_bias = 0x11111111}));
  for (Stored& matrix : std::span(all).last(3)) matrix.zeros = words(3, rows / 8).t();
  all.push_back(all.back());
  all.back().groups = at::randint(3, {1, 96}, at::kInt);
  all.push_back(all.back().with_words_in_rows());
  return all;
}

}  // namespace gloam::test
