#include "mock_gpu/operators.h"

#include <ATen/EmptyTensor.h>
#include <torch/library.h>

#include <set>

#include "mock_gpu/aliases.h"
#include "mock_gpu/arguments.h"
#include "mock_gpu/costs.h"
#include "mock_gpu/hollow.h"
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

void run_on_aliases(const c10::OperatorHandle& op, size_t first, torch::jit::Stack& stack) {
  Aliases aliases;
  for (size_t slot = first; slot < stack.size(); ++slot) stack[slot] = aliases.on_host(stack[slot]);
  op.redispatchBoxed(kHostKeys, &stack);
  aliases.write_back();
  for (size_t slot = first; slot < stack.size(); ++slot) stack[slot] = aliases.on_device(stack[slot]);
}

void run(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::FunctionSchema& schema = op.schema();
  const size_t first = stack->size() - schema.arguments().size();
  const std::vector<c10::IValue> arguments = c10::ArrayRef<c10::IValue>(*stack).slice(first).vec();
  check_devices(op, arguments);
  check_types(op, arguments);
  if (makes_host_wait(op, arguments)) note_wait(schema.name());
  if (!is_tracing()) return run_on_aliases(op, first, *stack);

  if (!run_without_values(op, *stack)) run_on_aliases(op, first, *stack);
  trace("library", schema.name(), cost_of_operator(schema, arguments, c10::ArrayRef<c10::IValue>(*stack).slice(first)));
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

bool is_borrowed_from_cpu(const c10::OperatorHandle& op) {
  const std::string& name = op.operator_name().name;
  if (!name.starts_with("aten::") || kAllocate.contains(name)) return false;
  if (name.find("_cpu") != std::string::npos || name.find("mkldnn") != std::string::npos) return false;
  return op.hasKernelForDispatchKey(c10::DispatchKey::CPU) || kChooseByDevice.contains(name) ||
         (takes_lists(op.schema()) && op.schema().overload_name().find("out") == std::string::npos);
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
                                                  : torch::CppFunction::makeFromBoxedFunction<run>());
  }
  library.impl("empty.memory_format", TORCH_FN(empty));
  library.impl("empty_strided", TORCH_FN(empty_strided));
  library.impl("record_stream", TORCH_FN(record_stream));
  register_matmuls(library);
  register_flash_attention(library);
}

}  // namespace gloam::mock
