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

// The codes are floats if there is an `outer` scale. A group whose scale has rounded to 0 becomes zeros.
Stored encoded(const Tensor& matrix, const Tensor& scales, const Tensor& outer,
               std::optional<uint64_t> key = std::nullopt) {
  const bool floats = outer.defined();
  const Tensor wide = floats ? scales.to(at::kFloat) / outer : scales.to(at::kFloat);
  const Tensor steps = (matrix.unflatten(1, {wide.size(1), -1}) / wide.masked_fill(wide == 0, INFINITY).unsqueeze(2))
                           .flatten(1)
                           .contiguous();
  const kernels::Window whole{{0, steps.size(0)}, {0, steps.size(1)}, steps.size(1)};
  if (key) kernels::round_stochastically(steps.data_ptr<float>(), whole, floats ? kE2M1 : kIntegers, *key);
  const Tensor midpoints = at::tensor({0.25F, 0.75F, 1.25F, 1.75F, 2.5F, 3.5F, 5.0F});
  const Tensor codes = floats
                           ? at::bucketize(steps.abs(), midpoints, /*out_int32=*/true).add_((steps < 0).to(at::kInt), 8)
                           : steps.round_().clamp_(-8, 7).add_(8).to(at::kInt);
  Stored result = Stored::nibbles(pack_nibbles(codes), scales, matrix.size(1) / scales.size(1),
                                  {.floats = floats, .divides = floats});
  result.outer = outer;
  return result;
}

}  // namespace

Stored to_int4(const Tensor& matrix, int64_t group_size) {
  return encoded(matrix, (peaks_of(matrix, group_size) / 7.5).to(at::kBFloat16), {});
}

Stored to_nvfp4(const Tensor& matrix, int64_t group_size, float peak) {
  constexpr double kMostOuter = 1e30;
  const Tensor outer = at::full({1, 1}, std::min(kLargestScale * kE2M1.largest / peak, kMostOuter), at::kFloat);
  const Tensor scales = (peaks_of(matrix, group_size) / kE2M1.largest * outer).clamp_max_(kLargestScale);
  return encoded(matrix, scales.to(at::kFloat8_e4m3fn), outer);
}

Stored with_scales_of(const Stored& like, const Tensor& matrix, uint64_t key) {
  const bool multiplies = like.outer.defined() && !like.encoding.nibbles.divides;
  return encoded(matrix, like.scales, multiplies ? like.outer.reciprocal() : like.outer, key);
}

}  // namespace gloam::ops
