#include "engine/gathering.h"

#include <numeric>

namespace gloam {
namespace {

// A slice of this size goes straight to its place, since copying it would take longer than an exchange takes to start.
constexpr size_t kLeastBytesAlone = size_t{8} << 20U;

// The parameters may mix types.
Tensor as_bytes(const Tensor& tensor) {
  return tensor.numel() == 0 ? at::empty({0}, tensor.options().dtype(at::kByte)) : tensor.view(-1).view(at::kByte);
}

}  // namespace

Gathering::Gathering(const std::vector<Parameter*>& parameters, Tensors slices) : slices_(std::move(slices)) {
  const Group& replicas = *parameters.front()->placement.replicas;
  const auto place_of = [&](size_t member, int64_t replica) {
    return as_bytes(rows_of(slices_[member], parameters[member]->placement.shard_rows(replica)));
  };
  std::vector<size_t> small;
  Tensors own;
  for (size_t member = 0; member < parameters.size(); ++member) {
    const Parameter& parameter = *parameters[member];
    const Tensor& slice = slices_[member];
    if (slice.nbytes() < kLeastBytesAlone) {
      small.push_back(member);
      own.push_back(as_bytes(parameter.shard.contiguous()));
      continue;
    }
    // An exchange may not write what it reads.
    const Tensor shard = parameter.shard.is_alias_of(slice) ? parameter.shard.clone() : parameter.shard.contiguous();
    Counts bytes(replicas.size());
    for (int64_t replica = 0; replica < replicas.size(); ++replica) bytes[replica] = place_of(member, replica).numel();
    exchanges_.push_back(replicas.start_all_gather(as_bytes(shard), bytes, as_bytes(slice)));
  }
  if (small.empty()) return;

  Counts bytes(replicas.size());
  for (int64_t replica = 0; replica < replicas.size(); ++replica) {
    for (const size_t member : small) {
      places_.push_back(place_of(member, replica));
      bytes[replica] += places_.back().numel();
    }
  }
  packed_ = at::empty({std::reduce(bytes.begin(), bytes.end())}, own.front().options());
  exchanges_.push_back(replicas.start_all_gather(at::cat(own), bytes, packed_));
}

Tensors Gathering::finish() && {
  for (Pending& exchange : exchanges_) exchange.wait();
  if (!places_.empty()) {
    Counts sizes;
    for (const Tensor& place : places_) sizes.push_back(place.numel());
    at::_foreach_copy_(places_, std::exchange(packed_, Tensor()).split_with_sizes(sizes));
  }
  return std::move(slices_);
}

}  // namespace gloam
