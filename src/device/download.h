// A small tensor on its way to the host.
#pragma once

#include <c10/core/Event.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include "tensor/tensor.h"

namespace gloam {

// Work that is queued after it keeps the device busy while the host waits.
class Download {
 public:
  explicit Download(const Tensor& tensor) : copy_(tensor) {
    if (tensor.is_cpu()) return;
    copy_ = at::empty(tensor.sizes(), at::dtype(tensor.scalar_type()).pinned_memory(true));
    copy_.copy_(tensor, /*non_blocking=*/true);
    const c10::DeviceType type = tensor.device().type();
    arrived_.emplace(type).record(c10::impl::VirtualGuardImpl(type).getStream(tensor.device()));
  }

  Tensor wait() const {
    if (arrived_) arrived_->synchronize();
    return copy_;
  }

 private:
  Tensor copy_;
  std::optional<c10::Event> arrived_;
};

}  // namespace gloam
