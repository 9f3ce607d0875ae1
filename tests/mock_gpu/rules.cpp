#include "mock_gpu/rules.h"

#include <algorithm>
#include <set>

#include "mock_gpu/memory.h"
#include "mock_gpu/runtime.h"

namespace gloam::mock {
namespace {

using Names = std::set<std::string_view>;

// These take a CPU tensor with no dimensions as a number, as the pointwise operators do.
const Names kTakeHostScalars{"aten::fill_",        "aten::masked_fill_",  "aten::index_fill_", "aten::_index_put_impl_",
                             "aten::_fused_adam_", "aten::_fused_adamw_", "aten::where",       "aten::floor_divide"};

// The host needs their result, or its size.
const Names kReadOnHost{"aten::_local_scalar_dense",
                        "aten::equal",
                        "aten::nonzero",
                        "aten::masked_select",
                        "aten::bincount",
                        "aten::_unique",
                        "aten::_unique2",
                        "aten::unique_dim",
                        "aten::unique_consecutive"};

bool is_copy(const c10::OperatorHandle& op) { return op.schema().name() == "aten::copy_"; }

bool is_index_list(const c10::Argument& argument) {
  return argument.name() == "indices" && argument.type()->kind() == c10::ListType::Kind;
}

template <typename Test>
bool any_tensor(const c10::IValue& value, const Test& test) {
  const auto passes = [&](const c10::IValue& one) {
    return one.isTensor() && one.toTensor().defined() && test(one.toTensor());
  };
  return value.isList() ? std::ranges::any_of(value.toListRef(), passes) : passes(value);
}

}  // namespace

void check_devices(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments) {
  if (is_copy(op)) return;
  const c10::FunctionSchema& schema = op.schema();
  for (size_t position = 0; position < arguments.size(); ++position) {
    const c10::Argument& argument = schema.arguments()[position];
    const c10::IValue& value = arguments[position];
    if (value.isDevice()) check_is_opened(value.toDevice());
    TORCH_CHECK(!value.isGenerator(), schema.name(), " on ", opened_device(), " got a generator of the CPU");
    if (is_index_list(argument)) continue;

    const bool is_written = argument.alias_info() != nullptr && argument.alias_info()->isWrite();
    const auto is_misplaced = [&](const at::Tensor& tensor) {
      if (!tensor.is_cpu() || tensor.unsafeGetTensorImpl()->is_wrapped_number()) return false;
      return tensor.dim() > 0 || is_written ||
             !(op.hasTag(at::Tag::pointwise) || kTakeHostScalars.contains(schema.name()));
    };
    TORCH_CHECK(!any_tensor(value, is_misplaced), "Expected all tensors to be on the same device, but ", schema.name(),
                " on ", opened_device(), " got `", argument.name(), "` on the CPU");
  }
}

bool makes_host_wait(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments) {
  const c10::FunctionSchema& schema = op.schema();
  if (is_copy(op)) {
    const at::Tensor& to = arguments[0].toTensor();
    const at::Tensor& from = arguments[1].toTensor();
    if (to.is_cpu() == from.is_cpu() || to.numel() == 0) return false;
    return !arguments[2].toBool() || (to.is_cpu() && !is_pinned(to.const_data_ptr()));
  }
  if (schema.name() == "aten::repeat_interleave") return arguments.back().isNone();  // the size of the output
  for (size_t position = 0; position < arguments.size(); ++position) {
    const auto is_mask_or_on_host = [](const at::Tensor& index) {
      return index.is_cpu() || index.scalar_type() == at::kBool;
    };
    if (is_index_list(schema.arguments()[position]) && any_tensor(arguments[position], is_mask_or_on_host)) return true;
  }
  return kReadOnHost.contains(schema.name());
}

}  // namespace gloam::mock
