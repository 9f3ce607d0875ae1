#include "ops/gpu/proof.h"

#include "base/text.h"
#include "gpu/on_gpu.h"
#include "parallel/differentiable.h"

namespace gloam::test {
namespace {

// The identity, whose kernel multiplies the gradient by `factor`.
double error_of_identity(double factor) {
  const auto operation = [factor](const ops::Backend& backend, const Tensors& inputs) {
    const double applied = backend.uses_gpu_kernel(inputs[0]) ? factor : 1;
    return with_adjoint(
        inputs[0], [](const Tensor& x) { return x.clone(); }, [applied](const Tensor& x) { return x * applied; });
  };
  return ops::error_against_reference(operation, {gpu_noise({8, 8})});
}

void expect_given_up(const std::string& what, const std::function<double()>& error) {
  testing::internal::CaptureStderr();
  EXPECT_FALSE(ops::prove_once(what, error));
  const std::string warning = testing::internal::GetCapturedStderr();
  for (const std::string& part : {what, std::string("the slower reference"), std::string("scripts/gpu-report")}) {
    EXPECT_NE(warning.find(part), std::string::npos) << warning;
  }
  EXPECT_FALSE(ops::prove_once(what, [] { return 0; }));
}

TEST(Proof, GivesUpAWrongKernelAloneAndSaysWhatToReport) {
  for (const double factor : {1.1, std::nan("")}) {
    expect_given_up(concat("a kernel off by ", factor), [&] { return error_of_identity(factor); });
  }
  expect_given_up("a kernel that is refused", []() -> double { throw LaunchError("too many resources"); });
  EXPECT_TRUE(ops::prove_once("a right kernel", [] { return error_of_identity(1); }));
}

}  // namespace
}  // namespace gloam::test
