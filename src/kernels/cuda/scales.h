// The scales of quantised weights, from their stored bits to float32.
#pragma once

#include "kernels/cuda/values.h"
#include "kernels/matrix.h"

namespace gloam::kernels::cuda {

// The code's bits, moved to a float's places, give its value but for the exponents' bias. That holds for subnormal
// codes too.
GLOAM_DEVICE float decode_float8(uint32_t code) {
  if ((code & 0x7FU) == 0x7FU) return NAN;
  return from_bits((code & 0x80U) << 24U | (code & 0x7FU) << 20U) * 0x1p120F;
}

GLOAM_DEVICE uint32_t load_scale(const void* scales, Element element, int64_t index) {
  if (element == Element::kFloat32) return static_cast<const uint32_t*>(scales)[index];
  if (element == Element::kFloat8 || element == Element::kExponent) return static_cast<const uint8_t*>(scales)[index];
  return static_cast<const uint16_t*>(scales)[index];
}

GLOAM_DEVICE float decode_scale(uint32_t bits, Element element) {
  if (element == Element::kFloat32) return from_bits(bits);
  if (element == Element::kFloat8) return decode_float8(bits);
  if (element == Element::kExponent) return from_bits(bits == 0 ? 1U << 22U : bits << 23U);
  if (element == Element::kBFloat16) return from_bits(bits << 16U);
  if ((bits & 0x7C00U) == 0x7C00U) return NAN;
  return from_bits((bits & 0x8000U) << 16U | (bits & 0x7FFFU) << 13U) * 0x1p112F;
}

}  // namespace gloam::kernels::cuda
