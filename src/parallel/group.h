// Ranks that communicate. A group of one has no backend, and its collectives return what they are given.
#pragma once

#include <functional>
#include <memory>
#include <string>

#include "base/error.h"
#include "device/communicator.h"
#include "tensor/tensor.h"

namespace c10d {
class Backend;
}

namespace gloam {

// A failed or overdue exchange. It is seldom the first cause: usually another rank has died or stalled.
class CommunicationError : public Error {
 public:
  using Error::Error;
};

// Whether the main thread or the GPU waits for other ranks. After a time-out, the ranks that do not are to blame.
bool is_waiting_for_ranks();

// An exchange under way, which keeps its buffers alive.
class Pending {
 public:
  Pending() = default;
  explicit Pending(std::function<void()> wait) : wait_(std::move(wait)) {}

  // Between GPUs it is the current stream that waits, and not the host. Does nothing the second time.
  void wait();

 private:
  std::function<void()> wait_;
};

// A number of rows for each rank of a group.
using Counts = std::vector<int64_t>;

// `size` rows shared out as evenly as they can be.
Counts even_counts(int64_t size, int64_t ranks);

class DeviceChannel;

// How a group's tensors travel between GPUs. A send holds up what is queued behind it on its channel, so messages to
// higher and to lower ranks each have their own.
struct DeviceChannels {
  std::shared_ptr<DeviceChannel> collectives;
  std::shared_ptr<DeviceChannel> upward;
  std::shared_ptr<DeviceChannel> downward;
};

// Tensors may be on the host or on the GPU, but on the same for all ranks of one exchange.
class Group {
 public:
  Group() = default;
  explicit Group(std::shared_ptr<c10d::Backend> backend);

  // Without them, tensors on a GPU go through the host.
  void set_device_channels(DeviceChannels channels) { device_ = std::move(channels); }

  int64_t rank() const { return rank_; }
  int64_t size() const { return size_; }
  bool alone() const { return size_ == 1; }

  // This rank's even share of `size` things.
  Range share(int64_t size) const { return gloam::share(size, size_, rank_); }

  // In place, on a contiguous tensor.
  Pending start_all_reduce(const Tensor& tensor, Reduction reduction = Reduction::kSum) const;
  Tensor all_reduce(const Tensor& tensor, Reduction reduction = Reduction::kSum) const;

  // Rank r gets `sent[r]` of the rows, and `received[r]` rows come from it. Any element type goes, as bytes.
  Pending start_all_to_all(const Tensor& rows, const Counts& sent, const Tensor& into, const Counts& received) const;
  Tensor all_to_all(const Tensor& rows, const Counts& sent, const Counts& received) const;

  // Every rank's rows, in the order of the ranks. `into` is contiguous.
  Pending start_all_gather(const Tensor& rows, const Counts& counts, const Tensor& into) const;
  Tensor all_gather(const Tensor& rows, const Counts& counts) const;
  std::vector<std::string> all_gather(const std::string& text) const;

  // This rank's rows of the sum over ranks, added in float32 in the order of the ranks.
  Tensor reduce_scatter(const Tensor& rows, const Counts& counts) const;

  // Messages between two ranks with the same tag arrive in order. Between GPUs, tags mean nothing, and a send may hold
  // up the whole rank until it is received: both ranks must make their sends and receives in the same order.
  Pending start_send(const Tensor& tensor, int64_t to, int tag) const;
  void receive(const Tensor& into, int64_t from, int tag) const;

 private:
  bool goes_between_gpus(const Tensor& tensor) const { return !tensor.is_cpu() && device_.collectives; }
  DeviceChannel& channel_for(int64_t from, int64_t to) const { return from < to ? *device_.upward : *device_.downward; }

  std::shared_ptr<c10d::Backend> backend_;
  DeviceChannels device_;
  int64_t rank_ = 0;
  int64_t size_ = 1;
};

}  // namespace gloam
