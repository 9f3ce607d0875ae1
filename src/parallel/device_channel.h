// A communicator between GPUs with a stream of its own, so that its exchanges run beside the arithmetic.
#pragma once

#include <functional>
#include <memory>
#include <optional>

#include "parallel/group.h"

namespace gloam {

class DeviceChannel {
 public:
  using Connect = std::function<std::unique_ptr<Communicator>()>;
  using Queue = std::function<void(Communicator&, c10::Stream)>;

  // A communicator takes memory on the GPU, so it is made at the first exchange, which every rank must take part in.
  DeviceChannel(c10::Device device, Connect connect) : device_(device), connect_(std::move(connect)) {}

  // The exchange follows what is on the current stream, and `wait` holds up the current stream and not the host.
  // `buffers` are all the tensors that it reads or writes.
  Pending start(Tensors buffers, const Queue& queue);

 private:
  c10::Device device_;
  Connect connect_;
  std::shared_ptr<Communicator> communicator_;
  std::optional<c10::Stream> stream_;
};

}  // namespace gloam
