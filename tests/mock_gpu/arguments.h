// Looking into the arguments of any operator.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/function_schema.h>
#include <ATen/core/ivalue.h>

#include <vector>

namespace gloam::mock {

// A tensor or a list of them, with each that is defined changed. Other values stay as they are.
template <typename Change>
c10::IValue change_tensors(const c10::IValue& value, const Change& change) {
  const auto changed = [&](const c10::IValue& one) {
    return one.isTensor() && one.toTensor().defined() ? c10::IValue(change(one.toTensor())) : one;
  };
  if (!value.isTensorList() && !value.isOptionalTensorList()) return changed(value);
  const c10::impl::GenericList list(value.toList().elementType());
  for (const c10::IValue& element : value.toListRef()) list.push_back(changed(element));
  return list;
}

inline std::vector<at::Tensor> tensors_in(const c10::IValue& value) {
  std::vector<at::Tensor> tensors;
  change_tensors(value, [&](const at::Tensor& tensor) { return tensors.emplace_back(tensor); });
  return tensors;
}

inline bool is_written(const c10::Argument& argument) {
  return argument.alias_info() != nullptr && argument.alias_info()->isWrite();
}

// Whether it does the same to each tensor of a list.
inline bool takes_lists(const c10::FunctionSchema& schema) {
  return schema.name().starts_with("aten::_foreach_") || schema.name().starts_with("aten::_fused_adam");
}

}  // namespace gloam::mock
