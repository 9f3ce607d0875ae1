#include "engine/replicas.h"

#include "device/gpu.h"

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

// Zeros, for a parameter that nothing reached.
Tensors take_gradients(const Bucket& bucket) {
  Tensors gradients;
  Tensors unreached;
  for (const Parameter* parameter : bucket) {
    Tensor gradient = std::exchange(parameter->working.values.mutable_grad(), Tensor());
    if (!gradient.defined()) {
      gradient = unreached.emplace_back(at::empty(parameter->placement.slice.shape(), parameter->shard.options()));
    }
    gradients.push_back(gradient);
  }
  if (!unreached.empty()) at::_foreach_zero_(unreached);
  return gradients;
}

// A bucket's parameters all have a gradient so far, or none has.
void accumulate(const Bucket& bucket, const Tensors& gradients) {
  Tensors totals;
  for (size_t member = 0; member < bucket.size(); ++member) {
    Tensor& total = bucket[member]->gradient;
    if (total.defined()) {
      totals.push_back(total);
    } else {
      total = gradients[member];
    }
  }
  if (!totals.empty()) at::_foreach_add_(totals, gradients);
}

// Of the rows of [replicas, elements], first to last. It may overwrite them.
Tensor sum_in_order(const Tensor& rows) {
  if (rows.size(0) == 1) return rows[0];
  // One launch for any number of rows: a GPU scans each column in a thread. A CPU's scan would be slower than its sums.
  if (!rows.is_cpu() && rows.size(0) > 2) return rows.cumsum_(0)[-1].clone();
  const Tensor sum = rows[0] + rows[1];
  for (int64_t row = 2; row < rows.size(0); ++row) sum.add_(rows[row]);
  return sum;
}

}  // namespace

Replicas::Replicas(Model& model) : trained_(model.head_unit() + 2), sharded_weights_(model.head_unit() + 1) {
  for (Parameter* held : model.registry().held()) {
    Parameter& parameter = *held;
    if (parameter.trainable) add_to_buckets(parameter.tied ? trained_.back() : trained_[parameter.unit], parameter);
    if (parameter.placement.sharding == Sharding::kWeights) add_to_buckets(sharded_weights_[parameter.unit], parameter);
  }
}

Replicas::Fetch Replicas::start_fetch(int64_t unit) const {
  Fetch fetch{unit, {}};
  for (const Bucket& bucket : sharded_weights_[unit]) {
    Tensors slices;
    for (const Parameter* parameter : bucket) {
      Shape shape = parameter->placement.slice.shape();
      if (parameter->working.has_nibbles()) shape[1] = parameter->shard.size(1);
      slices.push_back(at::empty(shape, parameter->shard.options()));
    }
    fetch.buckets.emplace_back(bucket, std::move(slices));
  }
  return fetch;
}

// Layers and their backward passes hold a weight by its handle, whose data can therefore come and go.
void Replicas::gather_weights(int64_t unit, std::optional<int64_t> next_unit) {
  std::optional<Fetch> fetch = std::exchange(ahead_, std::nullopt);
  if (!fetch) fetch = start_fetch(unit);
  require(fetch->unit == unit, "the shards of unit ", fetch->unit, " were gathered, but unit ", unit, " came next");
  for (size_t index = 0; index < fetch->buckets.size(); ++index) {
    const Bucket& bucket = sharded_weights_[unit][index];
    const Tensors slices = std::move(fetch->buckets[index]).finish();
    for (size_t member = 0; member < bucket.size(); ++member) bucket[member]->working.values.set_data(slices[member]);
  }
  if (next_unit && gpu() != nullptr) ahead_ = start_fetch(*next_unit);
}

void Replicas::release_weights(int64_t unit) {
  for (const Bucket& bucket : sharded_weights_[unit]) {
    for (const Parameter* parameter : bucket) {
      parameter->working.values.set_data(at::empty({0}, parameter->shard.options()));
    }
  }
}

void Replicas::add_gradients(int64_t unit, bool last_before_update) {
  for (const Bucket& bucket : trained_.back()) unreduced_.insert(&bucket);
  for (const Bucket& bucket : trained_[unit]) {
    unreduced_.insert(&bucket);
    // Where the weights are not kept whole between micro-batches, neither are their gradients.
    if (last_before_update || placement_of(bucket).sharding == Sharding::kWeights) start_reducing(bucket);
  }
}

void Replicas::start_reducing(const Bucket& bucket) {
  unreduced_.erase(&bucket);
  const Group& replicas = *placement_of(bucket).replicas;
  if (replicas.alone()) return accumulate(bucket, take_gradients(bucket));
  if (transfers_.size() == kMostTransfers) finish_oldest_transfer();
  const Tensors gradients = take_gradients(bucket);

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
  const Tensor sum = sum_in_order(transfer.received);

  Tensors parts;
  int64_t offset = 0;
  for (const Parameter* parameter : *transfer.bucket) {
    const Tensor part = sum.narrow(0, offset, parameter->shard.numel()).view(parameter->shard.sizes());
    offset += parts.emplace_back(part).numel();
  }
  accumulate(*transfer.bucket, parts);
}

void Replicas::finish_transfers() {
  while (!transfers_.empty()) finish_oldest_transfer();
}

void Replicas::finish_reducing() {
  for (const std::vector<Bucket>& buckets : trained_) {
    for (const Bucket& bucket : buckets) {
      if (unreduced_.contains(&bucket)) start_reducing(bucket);
    }
  }
  finish_transfers();
}

void Replicas::share_updates() {
  for (const std::vector<Bucket>& buckets : trained_) {
    for (const Bucket& bucket : buckets) {
      if (placement_of(bucket).sharding != Sharding::kOptimizerState) continue;
      Tensors slices;
      for (const Parameter* parameter : bucket) slices.push_back(parameter->working.values.detach());
      Gathering(bucket, std::move(slices)).finish();
    }
  }
}

}  // namespace gloam
