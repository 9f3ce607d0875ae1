// Comparing an operation with a reference, forward and backward.
#pragma once

#include <gtest/gtest.h>

#include <functional>

#include "ops/backend.h"

namespace gloam::test {

// An element may be off by relative * |expected| + of_rms * (the RMS of all expected elements) + absolute.
struct Tolerance {
  double relative = 0;
  double of_rms = 0;
  double absolute = 0;
};

inline constexpr Tolerance kExact{};

// Float32 sums of n terms in two orders differ by about 2^-24 * sqrt(n) of their typical size. That is 2^-18 for a few
// thousand terms, and the worst element of a million is some five times the typical one.
inline constexpr Tolerance kFloat32Sums{.relative = 0x1p-16, .of_rms = 0x1p-15};

// Two such sums, each rounded to bfloat16 once, may land on neighbouring values, which are up to 2^-7 apart.
inline constexpr Tolerance kOneRounding{.relative = 0x1p-7, .of_rms = 0x1p-15};

// One of the two above, for a result of this type.
Tolerance rounded_once(at::ScalarType type);

// A failure names the worst element. Nothing is close to NaN.
testing::AssertionResult is_close(const Tensor& actual, const Tensor& expected, Tolerance tolerance);

Tensors in_float64(const Tensors& tensors);

using ops::kBFloat16Kernels;
using ops::kFloat32Kernels;
using ops::kReferenceKernels;

using Function = std::function<Tensor(const Tensors& inputs)>;
using Operation = std::function<Tensor(const ops::Backend& backend, const Tensors& inputs)>;

// The output, and then each input's gradient under a fixed random gradient of the output.
Tensors output_and_gradients(const Function& function, const Tensors& inputs);
Tensors output_and_gradients(const ops::Backend& backend, const Operation& operation, const Tensors& inputs);

// Compares two such lists. A result is held to `rounded_once`, unless `gradients` gives a tolerance for those.
void expect_close(const Tensors& actual, const Tensors& expected, std::optional<Tolerance> gradients = std::nullopt);

void expect_matches_reference(const Operation& operation, const Tensors& inputs,
                              std::optional<Tolerance> gradients = std::nullopt);

// Holds both the kernel and its reference to `definition`, which is given the inputs in float64.
void expect_matches_float64(const Operation& operation, const Function& definition, const Tensors& inputs,
                            std::optional<Tolerance> gradients = std::nullopt);

void expect_same_bits_on_any_threads(const std::function<Tensors()>& compute);
void expect_same_bits_on_any_threads(const Operation& operation, const Tensors& inputs);

// A suite whose tests run once for each type of activations.
class ForEachType : public testing::TestWithParam<at::ScalarType> {
 protected:
  static at::ScalarType type() { return GetParam(); }
};

// NOLINTBEGIN(*-macro-parentheses): the argument names a class
#define GLOAM_SUITE_FOR_EACH_TYPE(Suite) \
  class Suite : public ForEachType {};   \
  INSTANTIATE_TEST_SUITE_P(, Suite, testing::Values(at::kFloat, at::kBFloat16), testing::PrintToStringParamName())
// NOLINTEND(*-macro-parentheses)

}  // namespace gloam::test
