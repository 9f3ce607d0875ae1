#include "device/uploader.h"

#include <c10/core/StreamGuard.h>

#include "base/error.h"
#include "device/streams.h"

namespace gloam {
namespace {

// Large enough for the bus to reach its rate, and numerous enough that filling one never waits for it.
constexpr int64_t kBufferBytes = int64_t{32} << 20;
constexpr size_t kBuffers = 8;

}  // namespace

Uploader::Uploader(at::Device device)
    : stream_(new_stream(device)), may_start_(device.type()), finished_(device.type()) {
  buffers_.reserve(kBuffers);
  while (buffers_.size() < kBuffers) {
    buffers_.push_back(
        {at::empty({kBufferBytes}, at::dtype(at::kByte).pinned_memory(true)), c10::Event(device.type())});
  }
}

std::future<void> Uploader::start(Tensors sources, Tensors destinations) {
  may_start_.record(current_stream(stream_.device()));
  return std::async(std::launch::async, [this, from = std::move(sources), to = std::move(destinations)] {
    const c10::StreamGuard guard(stream_);
    may_start_.block(stream_);
    for (size_t index = 0; index < from.size(); ++index) copy(from[index], to[index]);
    finished_.record(stream_);
  });
}

void Uploader::hand_over() { finished_.block(current_stream(stream_.device())); }

void Uploader::copy(const Tensor& source, const Tensor& destination) {
  if (source.numel() == 0) return;
  const int64_t row_bytes = source.numel() / source.size(0) * source.element_size();
  require(row_bytes <= kBufferBytes, "cannot offload a tensor of shape ", source.sizes(), ": its rows are too long.");
  for (const Range rows : pieces({0, source.size(0)}, kBufferBytes / row_bytes)) {
    Buffer& buffer = buffers_[turn_++ % buffers_.size()];
    buffer.emptied.synchronize();
    const Tensor part = rows_of(source, rows);
    const Tensor staged =
        buffer.bytes.narrow(0, 0, rows.size() * row_bytes).view(part.scalar_type()).view(part.sizes());
    rows_of(destination, rows).copy_(staged.copy_(part), /*non_blocking=*/true);
    buffer.emptied.record(stream_);
  }
}

}  // namespace gloam
