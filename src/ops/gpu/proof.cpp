#include "ops/gpu/proof.h"

#include <ATen/CPUGeneratorImpl.h>

#include <set>

#include "base/error.h"
#include "device/gpu.h"
#include "ops/backend.h"
#include "parallel/differentiable.h"

namespace gloam::ops {
namespace {

Tensors result_and_gradients(const std::function<Tensor(const Tensors&)>& operation, const Tensors& inputs) {
  const at::AutoGradMode recording(true);
  Tensors leaves;
  leaves.reserve(inputs.size());
  for (const Tensor& input : inputs) leaves.push_back(input.detach().requires_grad_());
  const Tensor result = operation(leaves);
  Tensors all;
  if (result.requires_grad()) {
    all = gradients_of(result, proof_noise(result.sizes().vec(), result.scalar_type(), 0), leaves);
  }
  all.push_back(result.detach());
  return all;
}

}  // namespace

void prove_once(const std::string& what, const std::function<double()>& error, double tolerance) {
  static std::set<std::string> proven;
  if (!proven.insert(what).second) return;
  gpu()->without_counting([&] {
    const double found = error();
    require(found <= tolerance, "the GPU kernel for ", what, " differs from its twin by ", found, " on ",
            gpu()->facts().name, ", and may differ by ", tolerance,
            ". Pass --kernels reference, and send in the report of scripts/gpu-report.");
  });
}

Tensor proof_noise(const Shape& shape, at::ScalarType type, uint64_t seed) {
  return at::randn(shape, at::detail::createCPUGenerator(seed + 1)).to(type).to(compute_device());
}

double error_against_twin(const std::function<Tensor(const Tensors&)>& operation, const Tensors& inputs) {
  const Tensors found = result_and_gradients(operation, inputs);
  const KernelScope twins(Kernels::kReference);
  const Tensors right = result_and_gradients(operation, inputs);
  double worst = 0;
  for (size_t index = 0; index < right.size(); ++index) {
    if (!right[index].defined() || right[index].numel() == 0) continue;
    const Tensor truth = right[index].to(at::kFloat);
    const auto difference = (found[index].to(at::kFloat) - truth).norm().item<double>();
    if (std::isnan(difference)) return difference;
    if (difference > 0) worst = std::max(worst, difference / truth.norm().item<double>());
  }
  return worst;
}

}  // namespace gloam::ops
