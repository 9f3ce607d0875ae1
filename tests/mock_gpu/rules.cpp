#include "mock_gpu/rules.h"

#include <algorithm>
#include <set>

#include "mock_gpu/arguments.h"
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

const Names kMatmuls{"aten::mm", "aten::bmm", "aten::addmm", "aten::addmm_", "aten::baddbmm", "aten::baddbmm_"};

bool is_copy(const c10::OperatorHandle& op) { return op.schema().name() == "aten::copy_"; }

bool is_index_list(const c10::Argument& argument) {
  return argument.name() == "indices" && argument.type()->kind() == c10::ListType::Kind;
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

    const auto is_misplaced = [&](const at::Tensor& tensor) {
      if (!tensor.is_cpu() || tensor.unsafeGetTensorImpl()->is_wrapped_number()) return false;
      return tensor.dim() > 0 || is_written(argument) ||
             !(op.hasTag(at::Tag::pointwise) || kTakeHostScalars.contains(schema.name()));
    };
    TORCH_CHECK(!std::ranges::any_of(tensors_in(value), is_misplaced),
                "Expected all tensors to be on the same device, but ", schema.name(), " on ", opened_device(), " got `",
                argument.name(), "` on the CPU");
  }
}

void check_types(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments) {
  const std::string& name = op.schema().name();
  if (kMatmuls.contains(name)) {
    const at::Tensor& first = arguments[0].toTensor();
    TORCH_CHECK(first.is_floating_point() && first.element_size() > 1, name, " is not implemented for ",
                first.scalar_type());
  }
  TORCH_CHECK(!name.starts_with("aten::_fused_adam") || lists_go_together(op.schema(), arguments.slice(0, 4)), name,
              " wants weights, gradients and moments of one type and layout");
}

// Only a copy may change the type.
bool lists_go_together(const c10::FunctionSchema& schema, c10::ArrayRef<c10::IValue> arguments) {
  const std::vector<at::Tensor> leaders = tensors_in(arguments[0]);
  for (size_t position = 0; position < arguments.size(); ++position) {
    if (!arguments[position].isTensorList() || schema.arguments()[position].name() == "state_steps") continue;
    const std::vector<at::Tensor> tensors = tensors_in(arguments[position]);
    for (size_t index = 0; index < tensors.size(); ++index) {
      const at::Tensor& tensor = tensors[index];
      const at::Tensor& leader = leaders[index];
      const at::Tensor& typical = schema.name() == "aten::_foreach_copy_" ? tensors.front() : leaders.front();
      if (tensor.dtype() != typical.dtype() || !tensor.is_non_overlapping_and_dense() ||
          tensor.sizes() != leader.sizes() ||
          (tensor.strides() != leader.strides() && !(tensor.is_contiguous() && leader.is_contiguous()))) {
        return false;
      }
    }
  }
  return true;
}

bool makes_host_wait(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments) {
  const c10::FunctionSchema& schema = op.schema();
  if (is_copy(op)) {
    const at::Tensor& to = arguments[0].toTensor();
    const at::Tensor& from = arguments[1].toTensor();
    if (to.is_cpu() == from.is_cpu() || to.numel() == 0) return false;
    return !arguments[2].toBool() || !is_pinned((to.is_cpu() ? to : from).const_data_ptr());
  }
  if (schema.name() == "aten::repeat_interleave") return arguments.back().isNone();  // the size of the output
  for (size_t position = 0; position < arguments.size(); ++position) {
    const auto is_mask_or_on_host = [](const at::Tensor& index) {
      return index.is_cpu() || index.scalar_type() == at::kBool;
    };
    if (is_index_list(schema.arguments()[position]) &&
        std::ranges::any_of(tensors_in(arguments[position]), is_mask_or_on_host)) {
      return true;
    }
  }
  return kReadOnHost.contains(schema.name());
}

}  // namespace gloam::mock
