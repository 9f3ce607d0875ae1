#include "ops/gpu/proof.h"

#include <ATen/CPUGeneratorImpl.h>

#include <map>

#include "base/log.h"
#include "base/text.h"
#include "device/gpu.h"
#include "parallel/differentiable.h"

namespace gloam::ops {
namespace {

Tensors result_and_gradients(const Backend& backend, const Operation& operation, const Tensors& inputs) {
  const at::AutoGradMode recording(true);
  Tensors leaves;
  leaves.reserve(inputs.size());
  for (const Tensor& input : inputs) leaves.push_back(input.detach().requires_grad_());
  const Tensor result = operation(backend, leaves);
  Tensors all;
  if (result.requires_grad()) {
    all = gradients_of(result, proof_noise(result.sizes().vec(), result.scalar_type(), 0), leaves);
  }
  all.push_back(result.detach());
  return all;
}

// What is wrong with the kernels that `error` launches, or nothing.
std::string find_fault(const std::function<double()>& error, double tolerance) {
  try {
    const double found = error();
    return found <= tolerance ? "" : concat("differs from its reference by ", found, ", and may differ by ", tolerance);
  } catch (const LaunchError& refusal) {
    return concat("does not start (", refusal.cause(), ")");
  }
}

}  // namespace

bool prove_once(const std::string& what, const std::function<double()>& error, double tolerance) {
  static std::map<std::string, bool> verdicts;
  const auto [verdict, is_new] = verdicts.emplace(what, true);
  if (!is_new || !gpu()->facts().has_values) return verdict->second;
  while (true) {
    std::string fault;
    const Gpu::Launches launched = gpu()->apart([&] { fault = find_fault(error, tolerance); });
    if (fault.empty()) return true;
    const bool tries_again = gpu()->give_up_wgmma(launched);
    log::warning("the GPU kernel for ", what, " ", fault, " on ", gpu()->facts().name, ". The run goes on with ",
                 tries_again ? "its version for other cards, without wgmma" : "the slower reference",
                 ". Please report this, with the output of scripts/gpu-report.");
    if (!tries_again) return verdict->second = false;
  }
}

Tensor proof_noise(const Shape& shape, at::ScalarType type, uint64_t seed) {
  return at::randn(shape, at::detail::createCPUGenerator(seed + 1)).to(type).to(compute_device());
}

double error_against_reference(const Operation& operation, const Tensors& inputs) {
  const Tensors found = result_and_gradients(kBFloat16Kernels, operation, inputs);
  const Tensors right = result_and_gradients(kReferenceKernels, operation, inputs);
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
