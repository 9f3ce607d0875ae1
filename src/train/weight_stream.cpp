#include "train/weight_stream.h"

#include "base/machine.h"
#include "device/gpu.h"

namespace gloam {
namespace {

// Reading a byte of each page makes the kernel fetch it, and those after it.
void touch_pages(const Tensor& weight) {
  constexpr int64_t kPageBytes = 4096;
  if (weight.numel() == 0) return;
  const auto* bytes = static_cast<const volatile char*>(weight.const_data_ptr());
  const int64_t extent =
      (weight.numel() + (weight.size(0) - 1) * (weight.stride(0) - weight.numel() / weight.size(0))) *
      weight.element_size();
  for (int64_t offset = 0; offset < extent; offset += kPageBytes) static_cast<void>(+bytes[offset]);
}

}  // namespace

WeightStream::WeightStream(Model& model) : offloaded_(model.head_unit() + 1), mapped_(model.head_unit() + 1) {
  int64_t mapped_bytes = 0;
  for (Parameter& parameter : model.registry().parameters) {
    if (!parameter.placement.held || parameter.trainable) continue;
    if (parameter.offloaded) {
      offloaded_[parameter.unit].push_back(&parameter);
      if (!uploader_) uploader_.emplace(compute_device());
    } else if (parameter.working.values.is_cpu() && parameter.unit > 0) {  // the embedding is read by row
      const bool sharded = parameter.placement.sharding == Sharding::kWeights;
      mapped_bytes += static_cast<int64_t>(
          mapped_[parameter.unit].emplace_back(sharded ? parameter.shard : parameter.working.values).nbytes());
    }
  }
  // Weights that stay in memory are read once, and those of idle experts never.
  if (2 * mapped_bytes < available_memory_bytes()) std::ranges::fill(mapped_, Tensors());
}

// Each weight gets memory of its own, which lives for as long as anything refers to it.
WeightStream::Fetch WeightStream::start_fetch(int64_t unit) {
  Fetch fetch{unit, {}, {}};
  if (!mapped_[unit].empty()) {
    fetch.queued = std::async(std::launch::async, [this, unit] { std::ranges::for_each(mapped_[unit], touch_pages); });
  }
  if (!uploader_ || offloaded_[unit].empty()) return fetch;
  Tensors sources;
  for (const Parameter* parameter : offloaded_[unit]) {
    sources.push_back(parameter->shard);
    fetch.weights.push_back(at::empty(parameter->shard.sizes(), parameter->working.values.options()));
  }
  fetch.queued = uploader_->start(std::move(sources), fetch.weights);
  return fetch;
}

void WeightStream::acquire(int64_t unit, std::optional<int64_t> next_unit) {
  std::optional<Fetch> fetch = std::exchange(ahead_, std::nullopt);
  if (!fetch) fetch = start_fetch(unit);
  require(fetch->unit == unit, "the weights of unit ", fetch->unit, " were fetched, but unit ", unit, " came next");
  if (fetch->queued.valid()) fetch->queued.get();
  if (uploader_ && !fetch->weights.empty()) {
    uploader_->hand_over();
    for (size_t index = 0; index < fetch->weights.size(); ++index) {
      offloaded_[unit][index]->working.values.set_data(fetch->weights[index]);
    }
  }
  if (next_unit) ahead_ = start_fetch(*next_unit);
}

void WeightStream::release(int64_t unit) {
  for (const Parameter* parameter : offloaded_[unit]) {
    parameter->working.values.set_data(at::empty({0}, parameter->working.values.options()));
  }
}

}  // namespace gloam
