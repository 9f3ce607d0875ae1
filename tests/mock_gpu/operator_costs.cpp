#include <algorithm>
#include <set>

#include "mock_gpu/arguments.h"
#include "mock_gpu/costs.h"
#include "mock_gpu/rules.h"

namespace gloam::mock {
namespace {

using at::Tensor;
using Names = std::set<std::string_view>;

// They do not read what they write to.
const Names kOverwrite{"aten::copy_", "aten::fill_", "aten::zero_", "aten::_foreach_copy_", "aten::_foreach_zero_"};
// They touch only so much of their first argument as they have indices for.
const Names kPick{"aten::index_select", "aten::gather", "aten::index"};
const Names kPlace{"aten::scatter_", "aten::scatter_add_", "aten::index_copy_", "aten::index_add_"};
const Names kMultiply{"aten::mm", "aten::bmm"};
const Names kMultiplyAndAdd{"aten::addmm", "aten::addmm_", "aten::baddbmm", "aten::baddbmm_"};

// The fewest that one launch of an operation on lists takes.
constexpr int64_t kTensorsInLaunch = 30;

double bytes_in(const c10::IValue& value) {
  double bytes = 0;
  for (const Tensor& tensor : tensors_in(value)) bytes += bytes_of(tensor);
  return bytes;
}

double product_flops(const Tensor& left, const Tensor& right) {
  return 2 * static_cast<double>(left.numel()) * static_cast<double>(right.size(-1));
}

int64_t launches_of(const c10::FunctionSchema& schema, c10::ArrayRef<c10::IValue> arguments) {
  if (!takes_lists(schema)) return 1;
  const auto count = static_cast<int64_t>(arguments[0].toListRef().size());
  return lists_go_together(schema, arguments) ? (count + kTensorsInLaunch - 1) / kTensorsInLaunch : count;
}

}  // namespace

double bytes_of(const Tensor& tensor) {
  auto bytes = static_cast<double>(tensor.element_size());
  for (int64_t dimension = 0; dimension < tensor.dim(); ++dimension) {
    if (tensor.stride(dimension) != 0 || tensor.size(dimension) == 0) {
      bytes *= static_cast<double>(tensor.size(dimension));
    }
  }
  return bytes;
}

Cost cost_of_operator(const c10::FunctionSchema& schema, c10::ArrayRef<c10::IValue> arguments,
                      c10::ArrayRef<c10::IValue> results) {
  const std::string& name = schema.name();
  Cost cost{.launches = launches_of(schema, arguments)};
  if (kMultiply.contains(name)) cost.flops = product_flops(arguments[0].toTensor(), arguments[1].toTensor());
  const bool adds = kMultiplyAndAdd.contains(name);
  if (adds) cost.flops = product_flops(arguments[1].toTensor(), arguments[2].toTensor());

  double written = 0;
  for (size_t position = 0; position < results.size(); ++position) {
    if (schema.returns()[position].alias_info() == nullptr) written += bytes_in(results[position]);
  }
  for (size_t position = 0; position < arguments.size(); ++position) {
    const c10::Argument& argument = schema.arguments()[position];
    double bytes = bytes_in(arguments[position]);
    if (position == 0 && kPick.contains(name)) bytes = bytes_in(results[0]);
    if (position == 0 && kPlace.contains(name)) {
      bytes = std::min(bytes, bytes_in(arguments[3]) + bytes_in(arguments[2]));
    }
    const bool is_ignored = position == 0 && (kOverwrite.contains(name) || (adds && arguments[3].toScalar().equal(0)));
    if (!is_ignored && !argument.is_out()) cost.bytes += bytes;
    if (is_written(argument)) written += bytes;
  }
  cost.bytes += written;
  if (written == 0) cost.launches = 0;
  return cost;
}

}  // namespace gloam::mock
