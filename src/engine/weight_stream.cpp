#include "engine/weight_stream.h"

#include "base/machine.h"
#include "device/gpu.h"

namespace gloam {
namespace {

// Reading a byte of each page makes the kernel fetch it, and those after it.
void touch_pages(const Tensor& weight) {
  constexpr int64_t kPageBytes = 4096;
  if (weight.numel() == 0) return;
  const auto* bytes = static_cast<const volatile char*>(weight.const_data_ptr());
  int64_t extent = weight.element_size();
  for (int64_t axis = 0; axis < weight.dim(); ++axis) {
    extent += (weight.size(axis) - 1) * weight.stride(axis) * weight.element_size();
  }
  for (int64_t offset = 0; offset < extent; offset += kPageBytes) static_cast<void>(+bytes[offset]);
}

void list_member(const Parameter& stack, size_t member, const Stored& stacked, Tensors& sources,
                 Tensors& destinations) {
  for (const auto bulk : stacked.bulk_tensors()) {
    sources.push_back(stack.members[member]->on_host.*bulk);
    destinations.push_back(
        Stored(stacked.*bulk).member(static_cast<int64_t>(member), std::ssize(stack.members)).values);
  }
}

// With memory of its own for the bulk of the matrix, or of all the stack's members.
Stored room_for(const Parameter& parameter) {
  Stored room = parameter.working;
  for (const auto bulk : room.bulk_tensors()) {
    Shape shape = (parameter.on_host.*bulk).sizes().vec();
    shape[0] *= std::max<int64_t>(std::ssize(parameter.members), 1);
    room.*bulk = at::empty(shape, (room.*bulk).options());
  }
  return room;
}

}  // namespace

WeightStream::WeightStream(Model& model) : offloaded_(model.head_unit() + 1), mapped_(model.head_unit() + 1) {
  int64_t mapped_bytes = 0;
  for (Parameter* held : model.registry().held()) {
    Parameter& parameter = *held;
    if (parameter.trainable) continue;
    if (parameter.offloaded) {
      offloaded_[parameter.unit].push_back(&parameter);
      if (!uploader_) uploader_.emplace(compute_device());
    } else if (parameter.working.values.is_cpu() && parameter.unit > 0) {  // the embedding is read by row
      Stored own = parameter.working;
      if (parameter.placement.sharding == Sharding::kWeights) own.values = parameter.shard;
      for (const auto bulk : own.bulk_tensors()) {
        mapped_bytes += static_cast<int64_t>(mapped_[parameter.unit].emplace_back(own.*bulk).nbytes());
      }
    }
  }
  // Weights that stay in memory are read once, and those of idle experts never.
  if (2 * mapped_bytes < available_memory_bytes()) std::ranges::fill(mapped_, Tensors());
}

// Each weight gets memory of its own, which lives for as long as anything refers to it.
WeightStream::Fetch WeightStream::start_fetch(int64_t unit) {
  Fetch fetch{unit, {}, {}};
  if (reads_ahead_ && !mapped_[unit].empty()) {
    fetch.queued = std::async(std::launch::async, [this, unit] { std::ranges::for_each(mapped_[unit], touch_pages); });
  }
  if (!uploader_ || offloaded_[unit].empty()) return fetch;
  Tensors sources;
  Tensors destinations;
  for (const Parameter* parameter : offloaded_[unit]) {
    const Stored& weight = fetch.weights.emplace_back(room_for(*parameter));
    if (parameter->members.empty()) {
      for (const auto bulk : weight.bulk_tensors()) {
        sources.push_back(parameter->on_host.*bulk);
        destinations.push_back(weight.*bulk);
      }
      continue;
    }
    Presence& presence = presence_[parameter];
    presence.expected.resize(parameter->members.size());
    presence.uploaded = presence.expected;
    for (size_t member = 0; member < presence.uploaded.size(); ++member) {
      if (presence.uploaded[member]) list_member(*parameter, member, weight, sources, destinations);
    }
  }
  fetch.queued = uploader_->start(std::move(sources), std::move(destinations));
  return fetch;
}

void WeightStream::fetch_missing(const Parameter& stack, const std::vector<int64_t>& counts) {
  Presence& presence = presence_.at(&stack);
  presence.used.resize(counts.size());
  Tensors sources;
  Tensors destinations;
  for (size_t member = 0; member < counts.size(); ++member) {
    if (counts[member] == 0) continue;
    if (!presence.uploaded[member]) list_member(stack, member, stack.working, sources, destinations);
    presence.used[member] = presence.uploaded[member] = true;
  }
  if (sources.empty()) return;
  if (!urgent_uploader_) urgent_uploader_.emplace(compute_device());
  urgent_uploader_->start(std::move(sources), std::move(destinations)).get();
  urgent_uploader_->hand_over();
}

void WeightStream::acquire(int64_t unit, std::optional<int64_t> next_unit) {
  std::optional<Fetch> fetch = std::exchange(ahead_, std::nullopt);
  if (!fetch) fetch = start_fetch(unit);
  require(fetch->unit == unit, "the weights of unit ", fetch->unit, " were fetched, but unit ", unit, " came next");
  if (fetch->queued.valid()) fetch->queued.get();
  if (uploader_ && !fetch->weights.empty()) {
    uploader_->hand_over();
    for (size_t index = 0; index < fetch->weights.size(); ++index) {
      Parameter& parameter = *offloaded_[unit][index];
      for (const auto bulk : parameter.working.bulk_tensors()) {
        (parameter.working.*bulk).set_data(fetch->weights[index].*bulk);
      }
      if (parameter.members.empty()) continue;
      parameter.demand = [this, &parameter](const std::vector<int64_t>& counts) { fetch_missing(parameter, counts); };
    }
  }
  if (next_unit) ahead_ = start_fetch(*next_unit);
}

void WeightStream::release(int64_t unit) {
  for (Parameter* parameter : offloaded_[unit]) {
    for (const auto bulk : parameter->working.bulk_tensors()) {
      const Tensor& tensor = parameter->working.*bulk;
      tensor.set_data(at::empty({0}, tensor.options()));
    }
    parameter->demand = nullptr;
    Presence& presence = presence_[parameter];
    if (!presence.used.empty()) presence.expected = std::exchange(presence.used, {});
  }
}

}  // namespace gloam
