// Copies tensors from pageable memory to a device, beside the arithmetic.
#pragma once

#include <c10/core/Event.h>

#include <future>

#include "tensor/tensor.h"

namespace gloam {

// One batch of copies is under way at a time: `start`, wait for its future, `hand_over`.
class Uploader {
 public:
  explicit Uploader(at::Device device);

  // The destinations are contiguous, and are written only after the work that the current stream holds now, which
  // may be their memory's last user. The future is ready once all copies are queued.
  std::future<void> start(Tensors sources, Tensors destinations);

  // Makes the current stream wait for the copies. The host does not wait.
  void hand_over();

 private:
  struct Buffer {
    Tensor bytes;  // pinned
    c10::Event emptied;
  };

  void copy(const Tensor& source, const Tensor& destination);

  c10::Stream stream_;
  c10::Event may_start_;
  c10::Event finished_;
  std::vector<Buffer> buffers_;
  size_t turn_ = 0;
};

}  // namespace gloam
