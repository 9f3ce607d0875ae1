// A GPU module for machines without a GPU. Its device is backed by host memory, and its kernels are emulated.
//
//   GLOAM_MOCK_CARD       sm_90 (the default) or sm_80
//   GLOAM_MOCK_BYTES      the memory of the card, 80 GiB by default
//   GLOAM_MOCK_WAITS      a file that gets a line for each time that the host would have waited for a card
//   GLOAM_MOCK_BROKEN     the name of a problem, or "wgmma", whose kernels then write nothing
//   GLOAM_MOCK_TRACE      a folder that gets a list of the work, none of which is then done: see mock_gpu/trace.h
//   GLOAM_MOCK_VISIBLE    the cards that a process sees, such as 2,3
//   GLOAM_MOCK_EXCHANGES  a file that gets a line for each exchange between cards
#pragma once

#include <functional>
#include <map>
#include <string>

#include "device/gpu_module.h"

namespace gloam::mock {

// For each barrier, as file:line, whether some launch went wrong without it.
using BarrierNeeds = std::map<std::string, bool>;

// What tests may ask of it besides.
class MockGpu : public GpuModule {
 public:
  // Repeats each launch of `work` in other orders of its threads, and without each of its barriers in turn. It throws
  // if the order alone changes what a launch writes.
  virtual BarrierNeeds audit_barriers(const std::function<void()>& work) = 0;
};

}  // namespace gloam::mock
