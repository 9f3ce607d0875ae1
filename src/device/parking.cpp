#include "device/parking.h"

#include <c10/core/StreamGuard.h>

#include "device/streams.h"

namespace gloam {

Parking::Parking(at::Device device) : stream_(new_stream(device)), may_start_(device.type()) {}

void Parking::follow_current_stream() {
  may_start_.record(current_stream(stream_.device()));
  may_start_.block(stream_);
}

Tensor Parking::park(const Tensor& tensor) {
  const Tensor source = tensor.detach().contiguous();
  const Tensor parked = at::empty(source.sizes(), at::dtype(source.scalar_type()).pinned_memory(true));
  follow_current_stream();
  const c10::StreamGuard guard(stream_);
  parked.copy_(source, /*non_blocking=*/true);
  source.record_stream(stream_);  // or the allocator would give its memory to the next layer while it is being read
  return parked;
}

// The memory comes from the current stream, which will use and free it, and whose earlier work may be its last user.
c10::Event Parking::start_fetch(std::initializer_list<Tensor*> tensors) {
  std::vector<std::pair<Tensor, Tensor>> copies;
  for (Tensor* tensor : tensors) {
    if (!tensor->defined()) continue;
    const Tensor parked = *tensor;
    *tensor = at::empty(parked.sizes(), at::device(stream_.device()).dtype(parked.scalar_type()));
    copies.emplace_back(parked, *tensor);
  }
  follow_current_stream();
  const c10::StreamGuard guard(stream_);
  for (const auto& [from, to] : copies) to.copy_(from, /*non_blocking=*/true);
  c10::Event fetched(stream_.device_type());
  fetched.record(stream_);
  return fetched;
}

void Parking::hand_over(const c10::Event& fetched) const { fetched.block(current_stream(stream_.device())); }

}  // namespace gloam
