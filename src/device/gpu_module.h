// The code for GPUs is a module that is loaded on demand, so a run on the CPU needs no CUDA library.
#pragma once

#include <c10/core/Device.h>
#include <c10/util/intrusive_ptr.h>

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "kernels/cuda/problem.h"

namespace c10d {
class Store;
}

namespace gloam {

class Communicator;

// What a module implements. It exports `extern "C" gloam::GpuModule* gloam_gpu_module()`, and reports errors by
// throwing. It uses no function of the program that loads it.
class GpuModule {
 public:
  struct Facts {
    c10::Device device;
    std::string name;
    kernels::cuda::Card card;
    int64_t multiprocessors = 0;
    int64_t memory_bytes = 0;
    std::string uuid;        // the card's own, whatever number this process knows it by
    bool has_values = true;  // false for a device that only lists the work, on which nothing can be proved
  };

  GpuModule() = default;
  GpuModule(const GpuModule&) = delete;
  GpuModule& operator=(const GpuModule&) = delete;
  virtual ~GpuModule() = default;

  virtual int device_count() const = 0;
  // Makes one device the current one. It is called once, before all that follows.
  virtual Facts open(int index) = 0;

  virtual const std::vector<kernels::cuda::KernelEntry>& kernels() const = 0;
  // On the current stream.
  virtual void launch(const kernels::cuda::KernelEntry& kernel, const void* problem) = 0;

  // What could still be allocated, and the most that tensors have held.
  virtual int64_t free_bytes() const = 0;
  virtual int64_t peak_bytes() const = 0;

  // How often `work` makes the host wait for the device. On a card, that is what LibTorch reports, which
  // leaves out the wait for a Download.
  virtual int64_t count_waits(const std::function<void()>& work) = 0;

  // Returns once all `size` ranks have called it with the same store. No two of them may have the same card.
  virtual std::unique_ptr<Communicator> connect(const c10::intrusive_ptr<c10d::Store>& store, int rank, int size) = 0;
};

}  // namespace gloam
