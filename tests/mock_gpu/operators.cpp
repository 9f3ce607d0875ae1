#include "mock_gpu/operators.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ops/addmm.h>
#include <ATen/ops/baddbmm.h>
#include <ATen/ops/bmm.h>
#include <ATen/ops/mm.h>
#include <torch/library.h>

#include <set>

#include "mock_gpu/aliases.h"
#include "mock_gpu/memory.h"
#include "mock_gpu/rules.h"
#include "mock_gpu/runtime.h"

namespace gloam::mock {
namespace {

using at::ScalarType;
using at::Tensor;
using Names = std::set<std::string_view>;

constexpr c10::DispatchKeySet kDeviceKeys(c10::DispatchKey::PrivateUse1);
constexpr c10::DispatchKeySet kHostKeys(c10::DispatchKey::CPU);

// Their one kernel for all devices would ask an unknown device for operators of its own.
const Names kChooseByDevice{"aten::copy_", "aten::convolution", "aten::convolution_backward"};
// Their CPU kernels touch only sizes and storages, and so serve as they are.
const Names kOnlyLayout{"aten::view", "aten::as_strided", "aten::_reshape_alias", "aten::unfold",
                        "aten::set_", "aten::resize_",    "aten::is_set_to"};
const Names kAllocate{"aten::empty", "aten::empty_strided"};

void run_on_aliases(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const size_t first = stack->size() - op.schema().arguments().size();
  const auto arguments = c10::ArrayRef<c10::IValue>(*stack).slice(first);
  check_devices(op, arguments);
  if (makes_host_wait(op, arguments)) note_wait(op.schema().name());

  Aliases aliases;
  for (size_t slot = first; slot < stack->size(); ++slot) (*stack)[slot] = aliases.on_host((*stack)[slot]);
  op.redispatchBoxed(kHostKeys, stack);
  aliases.write_back();
  for (size_t slot = first; slot < stack->size(); ++slot) (*stack)[slot] = aliases.on_device((*stack)[slot]);
}

void run_as_is(const c10::OperatorHandle& op, torch::jit::Stack* stack) { op.redispatchBoxed(kHostKeys, stack); }

Tensor empty(at::IntArrayRef sizes, std::optional<ScalarType> type, std::optional<at::Layout> /*layout*/,
             std::optional<at::Device> device, std::optional<bool> pinned, std::optional<at::MemoryFormat> format) {
  TORCH_CHECK(!pinned.value_or(false), "Only dense CPU tensors can be pinned");
  check_is_opened(device.value_or(at::kPrivateUse1));
  return at::detail::empty_generic(sizes, &device_allocator(), kDeviceKeys, c10::dtype_or_default(type), format);
}

Tensor empty_strided(at::IntArrayRef sizes, at::IntArrayRef strides, std::optional<ScalarType> type,
                     std::optional<at::Layout> /*layout*/, std::optional<at::Device> device,
                     std::optional<bool> pinned) {
  TORCH_CHECK(!pinned.value_or(false), "Only dense CPU tensors can be pinned");
  check_is_opened(device.value_or(at::kPrivateUse1));
  return at::detail::empty_strided_generic(sizes, strides, &device_allocator(), kDeviceKeys,
                                           c10::dtype_or_default(type));
}

void record_stream(Tensor& /*tensor*/, at::Stream stream) { check_is_opened(stream.device()); }

// Products whose result is wider than their factors.

void check_types(const Tensor& left, const Tensor& right, ScalarType type) {
  TORCH_CHECK(left.scalar_type() == right.scalar_type(), "input dtypes must be the same");
  TORCH_CHECK(type == left.scalar_type() || (type == at::kFloat && c10::isReducedFloatingType(left.scalar_type())),
              "out_dtype must be the same as input dtype or fp32 for fp16/bf16 inputs");
}

Tensor& write(const Tensor& result, Tensor& out) {
  TORCH_CHECK(out.scalar_type() == result.scalar_type(), "out_dtype must be the same as the dtype of the out tensor");
  TORCH_CHECK(out.device() == result.device(), "Expected all tensors to be on the same device, but `out` is not");
  out.resize_(result.sizes()).copy_(result);
  return out;
}

template <Tensor (*kProduct)(const Tensor&, const Tensor&)>
struct WideProduct {
  static Tensor make(const Tensor& left, const Tensor& right, ScalarType type) {
    check_types(left, right, type);
    return kProduct(left.to(type), right.to(type));
  }
  static Tensor& into(const Tensor& left, const Tensor& right, ScalarType type, Tensor& out) {
    return write(make(left, right, type), out);
  }
};

template <Tensor (*kProduct)(const Tensor&, const Tensor&, const Tensor&, const at::Scalar&, const at::Scalar&)>
struct WideSum {
  static Tensor make(const Tensor& term, const Tensor& left, const Tensor& right, ScalarType type,
                     const at::Scalar& beta, const at::Scalar& alpha) {
    check_types(left, right, type);
    TORCH_CHECK(term.scalar_type() == type || term.scalar_type() == left.scalar_type(),
                "self dtype must be the same as either out_dtype or mat1 dtype");
    return kProduct(term.to(type), left.to(type), right.to(type), beta, alpha);
  }
  static Tensor& into(const Tensor& term, const Tensor& left, const Tensor& right, ScalarType type,
                      const at::Scalar& beta, const at::Scalar& alpha, Tensor& out) {
    return write(make(term, left, right, type, beta, alpha), out);
  }
};

template <typename Product>
void register_product(torch::Library& library, const std::string& name) {
  library.impl((name + ".dtype").c_str(), TORCH_FN(Product::make));
  library.impl((name + ".dtype_out").c_str(), TORCH_FN(Product::into));
}

bool is_borrowed_from_cpu(const c10::OperatorHandle& op) {
  const std::string& name = op.operator_name().name;
  if (!name.starts_with("aten::") || kAllocate.contains(name)) return false;
  if (name.find("_cpu") != std::string::npos || name.find("mkldnn") != std::string::npos) return false;
  return op.hasKernelForDispatchKey(c10::DispatchKey::CPU) || kChooseByDevice.contains(name);
}

}  // namespace

// A fallback would not do: it comes after the decompositions that operators have for devices without a kernel.
void register_operators() {
  static auto& library =
      *new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::PrivateUse1, __FILE__, __LINE__);
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const std::optional<c10::OperatorHandle> op = dispatcher.findSchema(name);
    if (!op || !is_borrowed_from_cpu(*op)) continue;
    library.impl(c10::toString(name).c_str(), kOnlyLayout.contains(name.name)
                                                  ? torch::CppFunction::makeFromBoxedFunction<run_as_is>()
                                                  : torch::CppFunction::makeFromBoxedFunction<run_on_aliases>());
  }
  library.impl("empty.memory_format", TORCH_FN(empty));
  library.impl("empty_strided", TORCH_FN(empty_strided));
  library.impl("record_stream", TORCH_FN(record_stream));
  register_product<WideProduct<at::mm>>(library, "mm");
  register_product<WideProduct<at::bmm>>(library, "bmm");
  register_product<WideSum<at::addmm>>(library, "addmm");
  register_product<WideSum<at::baddbmm>>(library, "baddbmm");
}

}  // namespace gloam::mock
