// Moves activations to the host's pinned memory and back, on a stream of its own beside the arithmetic.
#pragma once

#include <c10/core/Event.h>

#include "tensor/tensor.h"

namespace gloam {

// The host never waits. Copies run in the order of the calls, so a tensor may be fetched as soon as it is parked.
class Parking {
 public:
  explicit Parking(at::Device device);

  // Returns a copy on the host that only `start_fetch` may read. The caller may free the tensor at once, but not change
  // it.
  Tensor park(const Tensor& tensor);

  // Replaces each parked tensor that is defined by one on the device. None may be read or freed until `hand_over` has
  // been given the result.
  c10::Event start_fetch(std::initializer_list<Tensor*> tensors);

  // Makes the current stream wait for a fetch.
  void hand_over(const c10::Event& fetched) const;

 private:
  // Later copies wait for the work that the current stream holds now.
  void follow_current_stream();

  c10::Stream stream_;
  c10::Event may_start_;
};

}  // namespace gloam
