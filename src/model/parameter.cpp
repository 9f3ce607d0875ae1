#include "model/parameter.h"

#include <ATen/CPUGeneratorImpl.h>

#include "base/random.h"
#include "device/gpu.h"

namespace gloam {
namespace {

// A part of it, where and as the parameter keeps it.
Tensor values_for(const Parameter& parameter, const Stored& part) {
  const at::Device device = compute_device();
  if (parameter.changes()) {
    return at::empty(part.shape(), at::device(device).dtype(at::kFloat)).copy_(part.to_float32());
  }
  // Kernels read vectors in float32, and would otherwise widen them for each use.
  if (!device.is_cpu() && parameter.shape.size() == 1) return part.to_float32().to(device);
  return parameter.offloaded ? part.values : part.values.to(device);
}

}  // namespace

void Parameter::assign(const Stored& whole) {
  if (stack != nullptr) {
    const bool sharded = placement.sharding == Sharding::kWeights;
    (sharded ? shard : working.values).copy_((sharded ? placement.shard() : placement.slice).cut(whole).to_float32());
    return;
  }
  if (offloaded) placement.sharding = Sharding::kNothing;  // a machine's ranks share the mapped files anyway
  const at::Device device = compute_device();
  // Shards are exchanged as rows, so those must be rows of words too.
  const bool repacks = whole.has_nibbles() && !changes() && placement.sharding == Sharding::kWeights;
  const auto take = [&](const Box& box) {
    return values_for(
        *this, repacks ? whole.slice(0, box.ranges[0]).with_words_in_rows().slice(1, box.ranges[1]) : box.cut(whole));
  };
  working = changes() ? Stored() : placement.slice.cut(whole);
  if (repacks) working.encoding.nibbles.packs_outputs = false;
  if (offloaded) {
    on_host = working;
    for (const auto bulk : working.bulk_tensors()) working.*bulk = at::empty({0}, (working.*bulk).options());
  }
  for (const auto side : working.side_tensors()) working.*side = (working.*side).to(device);  // these stay whole
  if (offloaded || placement.sharding == Sharding::kWeights) {
    shard = take(placement.shard());
    working.values = at::empty({0}, shard.options().device(device));
  } else {
    working.values = take(placement.slice);
    shard = working.has_nibbles() ? working.values : rows_of(working.values.detach(), placement.shard_rows());
  }
  if (trainable) working.values.requires_grad_();
}

Tensor Parameter::part_of(const Tensor& of_stack) const {
  const Range rows = placement.shard_rows();
  if (rows.empty()) return rows_of(of_stack, {});
  return rows_of(of_stack, rows.shifted(placement.place_in_stack * shape[0] - stack->placement.shard_rows().begin));
}

Tensor Parameter::shard_as_used() const {
  if (!unit_columns || !placement.held) return shard;
  return with_unit_columns(shard, placement.sharding == Sharding::kNothing ? Group() : *placement.replicas);
}

Tensor Parameter::initial_values(uint64_t seed) const {
  const Tensor values = at::empty(shape, at::kFloat);
  if (initial.kind == Initial::kConstant) return values.fill_(initial.value);
  const at::Generator generator = at::detail::createCPUGenerator(derive(seed, name));
  return initial.kind == Initial::kNormal
             ? values.normal_(initial.mean, initial.value, generator)
             : values.uniform_(initial.mean - initial.value, initial.mean + initial.value, generator);
}

std::vector<Parameter*> as_stacked(const std::vector<Parameter*>& parameters) {
  std::vector<Parameter*> stacked = parameters;
  std::erase_if(stacked,
                [](const Parameter* one) { return one->stack != nullptr && one != one->stack->members.front(); });
  for (Parameter*& parameter : stacked) {
    if (parameter->stack != nullptr) parameter = parameter->stack;
  }
  return stacked;
}

Tensor with_unit_columns(const Tensor& matrix, const Group& sharers) {
  constexpr double kLeastSquaredLength = 1e-24;
  return matrix / sharers.all_reduce(matrix.square().sum(-2, /*keepdim=*/true)).clamp_min(kLeastSquaredLength).sqrt();
}

std::string kind_of(const std::string& name) {
  std::vector<std::string> parts = split(name, '.');
  for (std::string& part : parts) {
    if (part.find_first_not_of("0123456789") == std::string::npos) part = "*";
  }
  return join(parts, ".");
}

Tensor band_rows(const Tensor& part, int64_t first_row, int64_t block, Range band) {
  const Tensor within_block = at::arange(first_row, first_row + part.size(0), at::kLong).remainder(block);
  const Tensor rows = ((within_block >= band.begin) & (within_block < band.end)).nonzero().flatten();
  return part.index_select(0, rows.to(part.device()));
}

}  // namespace gloam
