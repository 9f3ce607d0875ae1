// The streams of any kind of device, without its headers.
#pragma once

#include <c10/core/impl/VirtualGuardImpl.h>

namespace gloam {

inline c10::Stream current_stream(c10::Device device) {
  return c10::impl::VirtualGuardImpl(device.type()).getStream(device);
}

inline c10::Stream new_stream(c10::Device device) {
  return c10::impl::VirtualGuardImpl(device.type()).getNewStream(device);
}

}  // namespace gloam
