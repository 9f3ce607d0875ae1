#include "mock_gpu/hollow.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/empty_strided.h>

#include <algorithm>

#include "mock_gpu/arguments.h"
#include "mock_gpu/runtime.h"

namespace gloam::mock {
namespace {

using at::Tensor;
using Values = std::vector<c10::IValue>;

bool is_table(const Tensor& tensor) {
  constexpr int64_t kLargest = int64_t{1} << 22U;
  const at::ScalarType type = tensor.scalar_type();
  return (type == at::kLong || type == at::kInt || type == at::kBool) && tensor.numel() <= kLargest;
}

Tensor laid_out_on(c10::Device device, const Tensor& model) {
  return at::empty_strided(model.sizes(), model.strides(), model.options().device(device));
}

// By the operator's own rule for shapes, which also checks the arguments.
Values results_by_meta(const c10::OperatorHandle& op, const Values& arguments) {
  std::vector<std::pair<Tensor, Tensor>> reference;  // on the device, and without data
  torch::jit::Stack stack;
  for (const c10::IValue& argument : arguments) {
    stack.push_back(change_tensors(argument, [&](const Tensor& tensor) {
      return tensor.is_cpu() ? tensor : reference.emplace_back(tensor, laid_out_on(c10::kMeta, tensor)).second;
    }));
  }
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::Meta), &stack);
  for (c10::IValue& result : stack) {
    result = change_tensors(result, [&](const Tensor& tensor) {
      for (const auto& [device, meta] : reference) {
        if (meta.is_same(tensor)) return device.sizes() == meta.sizes() ? device : device.resize_(meta.sizes());
      }
      return laid_out_on(opened_device(), tensor);
    });
  }
  return stack;
}

// The rows take the columns in turn, so routing is even.
void choose_evenly(const Tensor& chosen, int64_t columns) {
  auto* choices = chosen.mutable_data_ptr<int64_t>();
  for (int64_t index = 0; index < chosen.numel(); ++index) choices[index] = index % columns;
}

std::optional<Values> results_of(const c10::OperatorHandle& op, const Values& arguments) {
  const c10::FunctionSchema& schema = op.schema();
  const std::string& name = schema.name();
  if (name == "aten::_local_scalar_dense") return Values{c10::Scalar(1)};
  if (name == "aten::copy_") {
    if (const Tensor& to = arguments[0].toTensor(); to.is_cpu()) to.fill_(1);
    return Values{arguments[0]};
  }
  if (name == "aten::index_select" && schema.overload_name().empty()) {
    const Tensor& source = arguments[0].toTensor();
    std::vector<int64_t> shape = source.sizes().vec();
    shape.at(at::maybe_wrap_dim(arguments[1].toInt(), source.dim())) = arguments[2].toTensor().numel();
    return Values{at::empty(shape, source.options())};
  }
  if (takes_lists(schema) && schema.returns().size() == 1) {
    return Values{change_tensors(arguments[0], [&](const Tensor& tensor) {
      return name == "aten::_foreach_norm"
                 ? at::empty({}, tensor.options().dtype(arguments[2].toOptional<at::ScalarType>()))
                 : at::empty_like(tensor);
    })};
  }
  if (op.hasKernelForDispatchKey(c10::DispatchKey::Meta)) {
    Values results = results_by_meta(op, arguments);
    if (name == "aten::topk") choose_evenly(results[1].toTensor(), arguments[0].toTensor().size(-1));
    return results;
  }
  if (is_written(schema.arguments().front())) return Values(schema.returns().size(), arguments[0]);
  return std::nullopt;
}

}  // namespace

bool run_without_values(const c10::OperatorHandle& op, torch::jit::Stack& stack) {
  const auto first = stack.end() - std::ssize(op.schema().arguments());
  const Values arguments(first, stack.end());
  const auto has_values = [](const c10::IValue& value) { return std::ranges::all_of(tensors_in(value), is_table); };
  const std::optional<Values> results =
      std::ranges::all_of(arguments, has_values) ? std::nullopt : results_of(op, arguments);
  if (!results) return false;
  stack.erase(first, stack.end());
  stack.insert(stack.end(), results->begin(), results->end());
  return true;
}

}  // namespace gloam::mock
