// Stochastic rounding: a value goes to either neighbour in a narrower format, with the odds that leave its mean as it
// is.
#pragma once

#include <cstdint>

#include "base/range.h"

namespace gloam::kernels {

struct FloatFormat {
  int mantissa_bits;
  int least_exponent;  // of a normal number
  double largest;
};

// Where contiguous values lie in a whole matrix of `width` columns.
struct Window {
  Range rows;
  Range columns;
  int64_t width;
};

// Moves each value onto a number of the format, in place. An element's draw depends only on `key` and on its place in
// the whole matrix. Values that the format holds stay, and so do those beyond its range.
void round_stochastically(float* values, const Window& window, FloatFormat format, uint64_t key);

}  // namespace gloam::kernels
