#include "train/replicas.h"

namespace gloam {
namespace {

using Bucket = std::vector<Parameter*>;

// Each holds a copy of a unit's gradients, so more would cost memory and hide no more waiting.
constexpr size_t kMostTransfers = 2;

const Placement& placement_of(const Bucket& bucket) { return bucket.front()->placement; }

void add_to_buckets(std::vector<Bucket>& buckets, Parameter& parameter) {
  const auto found = std::ranges::find(buckets, parameter.placement.replicas,
                                       [](const Bucket& bucket) { return placement_of(bucket).replicas; });
  (found != buckets.end() ? *found : buckets.emplace_back()).push_back(&parameter);
}

// Zeros, if nothing reached the parameter.
Tensor take_gradient(Parameter& parameter) {
  const Tensor gradient = std::exchange(parameter.working.values.mutable_grad(), Tensor());
  return gradient.defined() ? gradient : at::zeros(parameter.placement.slice.shape(), parameter.shard.options());
}

Tensor as_bytes(const Tensor& tensor) {
  return tensor.numel() == 0 ? at::empty({0}, tensor.options().dtype(at::kByte)) : tensor.view(-1).view(at::kByte);
}

// Fills a slice for each parameter from the shards of all replicas. As bytes, since a bucket may mix types.
void gather(const Bucket& bucket, const Tensors& slices) {
  const Group& replicas = *placement_of(bucket).replicas;
  Tensors own;
  for (const Parameter* parameter : bucket) own.push_back(as_bytes(parameter->shard.contiguous()));
  Tensors destinations;
  Counts counts(replicas.size());
  for (int64_t replica = 0; replica < replicas.size(); ++replica) {
    for (size_t member = 0; member < bucket.size(); ++member) {
      destinations.push_back(as_bytes(rows_of(slices[member], bucket[member]->placement.shard_rows(replica))));
      counts[replica] += destinations.back().numel();
    }
  }
  const Tensor all = replicas.all_gather(at::cat(own), counts);
  int64_t offset = 0;
  for (const Tensor& destination : destinations) {
    destination.copy_(all.narrow(0, offset, destination.numel()));
    offset += destination.numel();
  }
}

}  // namespace

Replicas::Replicas(Model& model) : trained_(model.head_unit() + 2), sharded_weights_(model.head_unit() + 1) {
  for (Parameter* held : model.registry().held()) {
    Parameter& parameter = *held;
    if (parameter.trainable) add_to_buckets(parameter.tied ? trained_.back() : trained_[parameter.unit], parameter);
    if (parameter.placement.sharding == Sharding::kWeights) add_to_buckets(sharded_weights_[parameter.unit], parameter);
  }
}

// Layers and their backward passes hold a weight by its handle, whose data can therefore come and go.
void Replicas::gather_weights(int64_t unit) {
  for (const Bucket& bucket : sharded_weights_[unit]) {
    Tensors slices;
    for (const Parameter* parameter : bucket) {
      slices.push_back(at::empty(parameter->placement.slice.shape(), parameter->shard.options()));
    }
    gather(bucket, slices);
    for (size_t member = 0; member < bucket.size(); ++member) bucket[member]->working.values.set_data(slices[member]);
  }
}

void Replicas::release_weights(int64_t unit) {
  for (const Bucket& bucket : sharded_weights_[unit]) {
    for (const Parameter* parameter : bucket) {
      parameter->working.values.set_data(at::empty({0}, parameter->shard.options()));
    }
  }
}

void Replicas::start_reducing(int64_t unit, bool last_pass) {
  for (const Bucket& bucket : trained_[unit]) {
    // Where the weights are not kept whole between passes, neither are their gradients.
    if (last_pass || placement_of(bucket).sharding == Sharding::kWeights) start_reducing(bucket);
  }
}

void Replicas::start_reducing(const Bucket& bucket) {
  const Group& replicas = *placement_of(bucket).replicas;
  if (replicas.alone()) {
    for (Parameter* parameter : bucket) parameter->gradient = take_gradient(*parameter);
    return;
  }
  if (transfers_.size() == kMostTransfers) finish_oldest_transfer();
  Tensors gradients;
  for (Parameter* parameter : bucket) gradients.push_back(take_gradient(*parameter));

  // Laid out by the replica that they go to. Unsharded, there is one part that all get.
  const bool sharded = placement_of(bucket).sharding != Sharding::kNothing;
  Tensors parts;
  Counts counts(sharded ? replicas.size() : 1);
  for (int64_t replica = 0; replica < std::ssize(counts); ++replica) {
    for (size_t member = 0; member < bucket.size(); ++member) {
      parts.push_back(rows_of(gradients[member], bucket[member]->placement.shard_rows(replica)).flatten());
      counts[replica] += parts.back().numel();
    }
  }
  const Tensor outgoing = at::cat(parts);
  if (!sharded) {
    transfers_.push_back({&bucket, outgoing.unsqueeze(0), replicas.start_all_reduce(outgoing)});
    return;
  }
  const int64_t own = counts[replicas.rank()];
  const Tensor received = at::empty({replicas.size(), own}, outgoing.options());
  transfers_.push_back(
      {&bucket, received, replicas.start_all_to_all(outgoing, counts, received, Counts(replicas.size(), own))});
}

void Replicas::finish_oldest_transfer() {
  Transfer transfer = std::move(transfers_.front());
  transfers_.pop_front();
  transfer.pending.wait();
  const Tensors parts = transfer.received.unbind();
  const Tensor sum = parts.size() == 1 ? parts[0] : parts[0] + parts[1];
  for (size_t replica = 2; replica < parts.size(); ++replica) sum.add_(parts[replica]);

  int64_t offset = 0;
  for (Parameter* parameter : *transfer.bucket) {
    const Tensor part = sum.narrow(0, offset, parameter->shard.numel()).view(parameter->shard.sizes());
    parameter->gradient = parameter->gradient.defined() ? parameter->gradient.add_(part) : part;
    offset += part.numel();
  }
}

void Replicas::finish_reducing() {
  for (const Bucket& bucket : trained_.back()) start_reducing(bucket);
  while (!transfers_.empty()) finish_oldest_transfer();
}

void Replicas::share_updates() {
  for (const std::vector<Bucket>& buckets : trained_) {
    for (const Bucket& bucket : buckets) {
      if (placement_of(bucket).sharding != Sharding::kOptimizerState) continue;
      Tensors slices;
      for (const Parameter* parameter : bucket) slices.push_back(parameter->working.values.detach());
      gather(bucket, slices);
    }
  }
}

}  // namespace gloam
