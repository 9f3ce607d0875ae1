// The GPU of this process, if it has one.
#pragma once

#include <cstring>
#include <functional>
#include <map>
#include <set>

#include "base/error.h"
#include "device/gpu_module.h"

namespace gloam {

// A kernel that the card refuses to start.
class LaunchError : public Error {
 public:
  explicit LaunchError(const std::string& cause) : Error(cause + kAdvice) {}

  std::string_view cause() const { return {what(), std::strlen(what()) - std::strlen(kAdvice)}; }

 private:
  static constexpr const char* kAdvice = ". Pass --kernels reference.";
};

class Gpu {
 public:
  using Launches = std::map<std::string_view, int64_t>;  // by the name of the problem

  Gpu(GpuModule& module, int index) : module_(module), facts_(module.open(index)) {}

  GpuModule& module() const { return module_; }
  const GpuModule::Facts& facts() const { return facts_; }
  c10::Device device() const { return facts_.device; }

  // Whether some kernel solves the problem on this card. Only its sizes are read.
  template <typename Problem>
  bool solves(const Problem& problem) const {
    return find(Problem::kName, &problem) != nullptr;
  }

  template <typename Problem>
  void launch(const Problem& problem) {
    launch(Problem::kName, &problem);
  }

  const Launches& launches() const { return launches_; }
  // Returns the launches of `work`, which are not counted with the others.
  Launches apart(const std::function<void()>& work);

  // From now on, these problems take the kernels of the cards before Hopper. Returns whether any took others so far.
  bool give_up_wgmma(const Launches& problems);

 private:
  const kernels::cuda::KernelEntry* find(std::string_view name, const void* problem) const;
  void launch(std::string_view name, const void* problem);

  GpuModule& module_;
  GpuModule::Facts facts_;
  Launches launches_;
  std::set<std::string_view> on_wgmma_;       // problems that have taken a kernel for Hopper alone
  std::set<std::string_view> without_wgmma_;  // and those that may not
};

// Whether this machine shows the process a GPU. It loads nothing.
bool machine_has_gpu();

// Loads the module, which GLOAM_GPU_MODULE may name, and takes the GPU that belongs to this rank of the machine.
void open_gpu(int64_t local_rank);

// Null until one is open.
Gpu* gpu();

// Where this process computes: its GPU if one is open, or else the CPU.
c10::Device compute_device();

}  // namespace gloam
