#include "model/parameter.h"

#include <ATen/CPUGeneratorImpl.h>

#include "base/random.h"

namespace gloam {

void Parameter::assign(const Stored& whole) {
  const auto take = [&](const Box& box) {
    const Stored part = box.cut(whole);
    return trainable ? Stored(at::empty(box.shape(), at::kFloat).copy_(part.to_float32())) : part;
  };
  if (placement.sharding == Sharding::kWeights) {
    shard = take(placement.shard()).values;
    working = trainable ? Stored() : take(placement.slice);  // FP8 scales are small, and every replica keeps them
    working.values = at::empty({0}, shard.options());
  } else {
    working = take(placement.slice);
    shard = rows_of(working.values.detach(), placement.shard_rows());
  }
  if (trainable) working.values.requires_grad_();
}

Tensor Parameter::initial_values(uint64_t seed) const {
  const Tensor values = at::empty(shape, at::kFloat);
  if (initial.kind == Initial::kConstant) return values.fill_(initial.value);
  const at::Generator generator = at::detail::createCPUGenerator(derive(seed, name));
  return initial.kind == Initial::kNormal
             ? values.normal_(initial.mean, initial.value, generator)
             : values.uniform_(initial.mean - initial.value, initial.mean + initial.value, generator);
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
  return part.index_select(0, ((within_block >= band.begin) & (within_block < band.end)).nonzero().flatten());
}

}  // namespace gloam
