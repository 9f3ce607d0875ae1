#include "kernels/cpu/precision/rounding.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "base/random.h"
#include "kernels/cpu/threads.h"

namespace gloam::kernels {
namespace {

constexpr unsigned kDrawBits = 16;
constexpr unsigned kDoubleMantissaBits = 52;
constexpr int kDoubleBias = 1023;

// Never within 2^-17 of 0 or 1. So an FP8 code stays too, though dividing by its scale has left it a little off.
double draw(uint64_t key, uint64_t place) {
  return (static_cast<double>(scramble(key + scramble(place)) >> (64 - kDrawBits)) + 0.5) / (1U << kDrawBits);
}

// The distance between the format's numbers around `value`.
double spacing_at(double value, FloatFormat format) {
  const int exponent = static_cast<int>(std::bit_cast<uint64_t>(std::abs(value)) >> kDoubleMantissaBits) - kDoubleBias;
  const int biased = std::max(exponent, format.least_exponent) - format.mantissa_bits + kDoubleBias;
  return std::bit_cast<double>(static_cast<uint64_t>(biased) << kDoubleMantissaBits);
}

}  // namespace

void round_stochastically(float* values, const Window& window, FloatFormat format, uint64_t key) {
  const int64_t columns = window.columns.size();
  parallel_rows(window.rows.size(), columns, [&](Range rows) {
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      const int64_t first_place = (window.rows.begin + row) * window.width + window.columns.begin;
      for (int64_t column = 0; column < columns; ++column) {
        float& value = values[row * columns + column];
        const double magnitude = std::abs(value);
        if (std::isnan(magnitude) || magnitude > format.largest) continue;
        const double spacing = spacing_at(magnitude, format);
        const auto steps = static_cast<int64_t>(magnitude / spacing + draw(key, first_place + column));
        value = std::copysign(static_cast<float>(static_cast<double>(steps) * spacing), value);
      }
    }
  });
}

}  // namespace gloam::kernels
