// What a GPU module offers for moving tensors between the GPUs of a group of ranks. Its rules are NCCL's.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/Stream.h>

#include <vector>

namespace gloam {

enum class Reduction : uint8_t { kSum, kMax };

// Each call queues work on `stream`, and the caller keeps the tensors alive until that is done. They are contiguous,
// on the GPU and not empty. The work, and perhaps the call, waits for the matching calls of the other ranks. So a
// rank's calls to all of its communicators must follow an order that all ranks share.
class Communicator {
 public:
  struct Message {
    at::Tensor bytes;
    int peer;
  };
  using Messages = std::vector<Message>;

  Communicator() = default;
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;
  virtual ~Communicator() = default;

  // In place.
  virtual void all_reduce(const at::Tensor& values, Reduction reduction, c10::Stream stream) = 0;
  // Of the same number of bytes from every rank.
  virtual void all_gather(const at::Tensor& own, const at::Tensor& all, c10::Stream stream) = 0;
  // The messages of one call travel side by side. A rank may be its own peer.
  virtual void exchange(const Messages& sent, const Messages& received, c10::Stream stream) = 0;

  // Throws if work that is queued has failed. Any thread may call it.
  virtual void check() const = 0;
};

}  // namespace gloam
