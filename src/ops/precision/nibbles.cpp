#include "ops/precision/nibbles.h"

#include "kernels/cpu/precision/rounding.h"

namespace gloam::ops {
namespace {

constexpr kernels::FloatFormat kE2M1{.mantissa_bits = 1, .least_exponent = 0, .largest = 6};
constexpr kernels::FloatFormat kIntegers{.mantissa_bits = 3, .least_exponent = 3, .largest = 15};
constexpr double kLargestScale = 448;

Tensor peaks_of(const Tensor& matrix, int64_t group_size) {
  return matrix.unflatten(1, {-1, group_size}).abs().amax(2);
}

// Positive numbers are in the order of their bits.
Tensor narrowed(const Tensor& scales, at::ScalarType type, bool upward) {
  Tensor nearest = scales.to(type);
  const at::ScalarType bits = at::elementSize(type) == 1 ? at::kChar : at::kShort;
  if (upward) nearest.view(bits).add_((nearest.to(at::kFloat) < scales).to(bits));
  return nearest;
}

// A group whose scale has rounded to 0 becomes zeros.
Tensor in_steps(const Tensor& matrix, const Tensor& scales, kernels::FloatFormat format, std::optional<uint64_t> key) {
  const Tensor divisors = scales.masked_fill(scales == 0, INFINITY).unsqueeze(2);
  Tensor steps = (matrix.unflatten(1, {scales.size(1), -1}) / divisors).flatten(1).contiguous();
  const kernels::Window whole{{0, steps.size(0)}, {0, steps.size(1)}, steps.size(1)};
  if (key) kernels::round_stochastically(steps.data_ptr<float>(), whole, format, *key);
  return steps;
}

}  // namespace

Stored to_int4(const Tensor& matrix, int64_t group_size, std::optional<uint64_t> key) {
  const Tensor scales = narrowed(peaks_of(matrix, group_size) / (key ? 7 : 7.5), at::kBFloat16, key.has_value());
  const Tensor codes = in_steps(matrix, scales.to(at::kFloat), kIntegers, key).round_().clamp_(-8, 7).add_(8);
  return Stored::nibbles(pack_nibbles(codes.to(at::kInt)), scales, group_size, {});
}

Stored to_nvfp4(const Tensor& matrix, int64_t group_size, float peak, std::optional<uint64_t> key) {
  constexpr double kMostOuter = 1e30;
  const Tensor outer = at::full({1, 1}, std::min(kLargestScale * kE2M1.largest / peak, kMostOuter), at::kFloat);
  const Tensor scales = narrowed((peaks_of(matrix, group_size) / kE2M1.largest * outer).clamp_max_(kLargestScale),
                                 at::kFloat8_e4m3fn, key.has_value());
  const Tensor values = in_steps(matrix, scales.to(at::kFloat) / outer, kE2M1, key);
  const Tensor midpoints = at::tensor({0.25F, 0.75F, 1.25F, 1.75F, 2.5F, 3.5F, 5.0F});
  const Tensor codes = at::bucketize(values.abs(), midpoints, /*out_int32=*/true).add_((values < 0).to(at::kInt), 8);
  Stored result = Stored::nibbles(pack_nibbles(codes), scales, group_size, {.floats = true, .divides = true});
  result.outer = outer;
  return result;
}

}  // namespace gloam::ops
