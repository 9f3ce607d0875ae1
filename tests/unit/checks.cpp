#include "checks.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Parallel.h>

#include "base/text.h"
#include "parallel/differentiable.h"

namespace gloam::test {
namespace {

Shape coordinates_of(int64_t element, at::IntArrayRef shape) {
  Shape coordinates(shape.size());
  for (size_t dimension = shape.size(); dimension-- > 0; element /= shape[dimension]) {
    coordinates[dimension] = element % shape[dimension];
  }
  return coordinates;
}

std::string result_name(size_t index) {
  return index == 0 ? "the output" : concat("the gradient of input ", index - 1);
}

}  // namespace

Tolerance rounded_once(at::ScalarType type) { return type == at::kBFloat16 ? kOneRounding : kFloat32Sums; }

testing::AssertionResult is_close(const Tensor& actual, const Tensor& expected, Tolerance tolerance) {
  if (actual.sizes() != expected.sizes()) {
    return testing::AssertionFailure() << concat("the shape is ", actual.sizes(), ", not ", expected.sizes());
  }
  if (actual.numel() == 0) return testing::AssertionSuccess();
  const Tensor got = actual.detach().cpu().to(at::kDouble).flatten();
  const Tensor wanted = expected.detach().cpu().to(at::kDouble).flatten();
  const double rms = std::sqrt(wanted.dot(wanted).item<double>() / static_cast<double>(wanted.numel()));
  const Tensor allowed = wanted.abs().mul_(tolerance.relative).add_(tolerance.of_rms * rms + tolerance.absolute);
  const Tensor excess = (got - wanted).abs_().sub_(allowed);
  const auto worst = excess.argmax().item<int64_t>();  // a NaN, if there is one
  if (excess[worst].item<double>() <= 0) return testing::AssertionSuccess();
  return testing::AssertionFailure() << (excess <= 0).logical_not().sum().item<int64_t>() << " of " << got.numel()
                                     << " elements are off. The worst, at ["
                                     << join(coordinates_of(worst, actual.sizes())) << "], is "
                                     << got[worst].item<double>() << " and should be " << wanted[worst].item<double>()
                                     << " within " << allowed[worst].item<double>();
}

Tensors in_float64(const Tensors& tensors) {
  Tensors wide;
  for (const Tensor& tensor : tensors) wide.push_back(tensor.to(at::kDouble));
  return wide;
}

Tensors output_and_gradients(const Function& function, const Tensors& inputs) {
  Tensors leaves;
  for (const Tensor& input : inputs) leaves.push_back(input.detach().requires_grad_());
  const Tensor output = function(leaves);
  // Bfloat16 values, so that outputs of every type get the very same gradient.
  const Tensor incoming = at::randn(output.sizes(), at::detail::createCPUGenerator(1)).to(at::kBFloat16);
  const Tensors gradients = gradients_of(output, upload(incoming.to(output.scalar_type()), output.device()), leaves);
  Tensors results{output.detach()};
  for (size_t input = 0; input < inputs.size(); ++input) {
    results.push_back(gradients[input].defined() ? gradients[input] : at::zeros_like(inputs[input]));
  }
  return results;
}

Tensors output_and_gradients(const ops::Backend& backend, const Operation& operation, const Tensors& inputs) {
  return output_and_gradients([&](const Tensors& leaves) { return operation(backend, leaves); }, inputs);
}

void expect_close(const Tensors& actual, const Tensors& expected, std::optional<Tolerance> gradients) {
  ASSERT_EQ(actual.size(), expected.size());
  for (size_t index = 0; index < actual.size(); ++index) {
    const Tolerance tolerance = index > 0 && gradients ? *gradients : rounded_once(actual[index].scalar_type());
    EXPECT_TRUE(is_close(actual[index], expected[index], tolerance)) << "in " << result_name(index);
  }
}

void expect_matches_reference(const Operation& operation, const Tensors& inputs, std::optional<Tolerance> gradients) {
  const Tensors fast =
      output_and_gradients(inputs.front().is_cpu() ? kFloat32Kernels : kBFloat16Kernels, operation, inputs);
  const Tensors plain = output_and_gradients(kReferenceKernels, operation, inputs);
  EXPECT_EQ(fast.front().scalar_type(), plain.front().scalar_type());
  expect_close(fast, plain, gradients);
}

void expect_matches_float64(const Operation& operation, const Function& definition, const Tensors& inputs,
                            std::optional<Tolerance> gradients) {
  const Tensors expected = output_and_gradients(definition, in_float64(inputs));
  for (const ops::Backend& backend : {kFloat32Kernels, kReferenceKernels}) {
    SCOPED_TRACE(backend.describe());
    expect_close(output_and_gradients(backend, operation, inputs), expected, gradients);
  }
}

void expect_same_bits_on_any_threads(const std::function<Tensors()>& compute) {
  const int usual_threads = at::get_num_threads();
  at::set_num_threads(1);
  const Tensors alone = compute();
  for (const int threads : {2, 5, 128}) {
    at::set_num_threads(threads);
    const Tensors shared = compute();
    for (size_t index = 0; index < alone.size(); ++index) {
      EXPECT_TRUE(is_close(shared[index], alone[index], kExact))
          << "in " << result_name(index) << ", on " << kFloat32Kernels.describe();
    }
  }
  at::set_num_threads(usual_threads);
}

void expect_same_bits_on_any_threads(const Operation& operation, const Tensors& inputs) {
  expect_same_bits_on_any_threads([&] { return output_and_gradients(kFloat32Kernels, operation, inputs); });
}

}  // namespace gloam::test
