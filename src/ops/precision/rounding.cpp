#include "ops/precision/rounding.h"

#include <limits>

#include "base/random.h"
#include "kernels/cpu/precision/rounding.h"

namespace gloam::ops {
namespace {

template <typename Number>
kernels::FloatFormat format_of() {
  using Limits = std::numeric_limits<Number>;
  return {Limits::digits - 1, Limits::min_exponent - 1, static_cast<float>(Limits::max())};
}

kernels::FloatFormat format_of(at::ScalarType type) {
  if (type == at::kFloat8_e4m3fn) return format_of<at::Float8_e4m3fn>();
  return type == at::kHalf ? format_of<at::Half>() : format_of<at::BFloat16>();
}

// Dimensions after the first count as one. A box cuts none after the second.
kernels::Window window_of(const Box& box, const Shape& shape) {
  if (shape.size() < 2) return {{0, 1}, shape.empty() ? Range{0, 1} : box.ranges[0], 0};
  const int64_t depth = c10::multiply_integers(shape.begin() + 2, shape.end());
  return {box.ranges[0], {box.ranges[1].begin * depth, box.ranges[1].end * depth}, shape[1] * depth};
}

}  // namespace

Stored rounded_without_bias(const Stored& part, const Box& box, const TensorInfo& whole) {
  if (whole.type == at::kFloat) return part;
  const kernels::FloatFormat format = format_of(whole.type);
  const Tensor values = at::empty(part.values.sizes(), at::kFloat).copy_(part.values.detach());
  Stored rounded = part;
  if (!part.is_plain()) {
    rounded.values = at::ones_like(values);
    values.div_(rounded.to_float32()).clamp_(-format.largest, format.largest);
  }
  // A tensor may be narrowed twice, and the second rounding would be biased if it had the draws of the first.
  const uint64_t key = derive(format.mantissa_bits, whole.name);
  kernels::round_stochastically(values.data_ptr<float>(), window_of(box, whole.shape), format, key);
  rounded.values = values.to(whole.type);
  return rounded;
}

}  // namespace gloam::ops
