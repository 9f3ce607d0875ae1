#include "ops/gpu/proof.h"

#include "base/error.h"
#include "gpu/on_gpu.h"
#include "ops/backend.h"
#include "parallel/differentiable.h"

namespace gloam::test {
namespace {

// The identity, whose kernel multiplies the gradient by `factor`.
std::string complaint_about(const std::string& what, double factor) {
  const auto operation = [factor](const Tensors& inputs) {
    const double applied = ops::uses_gpu_kernel(inputs[0]) ? factor : 1;
    return with_adjoint(
        inputs[0], [](const Tensor& x) { return x.clone(); }, [applied](const Tensor& x) { return x * applied; });
  };
  try {
    ops::prove_once(what, [&] { return ops::error_against_twin(operation, {gpu_noise({8, 8})}); });
  } catch (const Error& error) {
    return error.what();
  }
  return "";
}

TEST(Proof, StopsAtAWrongGradientAndNamesTheWayOut) {
  EXPECT_EQ(complaint_about("a right kernel", 1), "");
  for (const double factor : {1.1, std::nan("")}) {
    const std::string complaint = complaint_about(concat("a kernel off by ", factor), factor);
    EXPECT_NE(complaint.find("a kernel off by"), std::string::npos);
    EXPECT_NE(complaint.find("--kernels reference"), std::string::npos);
  }
}

}  // namespace
}  // namespace gloam::test
