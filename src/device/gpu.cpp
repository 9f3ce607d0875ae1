#include "device/gpu.h"

#include <c10/core/AutogradState.h>
#include <dlfcn.h>

#include <memory>
#include <utility>

#include "base/files.h"
#include "base/machine.h"

namespace gloam {
namespace {

// Never destroyed, and nor is its module unloaded, since tensors may be freed while the process ends.
Gpu* opened = nullptr;

kernels::cuda::Card before_hopper(kernels::cuda::Card card) {
  card.capability = std::min(card.capability, 89);
  return card;
}

fs::path module_path() {
  return environment("GLOAM_GPU_MODULE").value_or((own_folder() / "libgloam_cuda.so").string());
}

GpuModule& load_module() {
  const fs::path path = module_path();
  require(fs::exists(path), "this gloam was built without CUDA: there is no ", path.string(),
          ". Build it with nvcc on the PATH and a CUDA wheel of torch, or pass --device cpu.");
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  // NOLINTNEXTLINE(concurrency-mt-unsafe): glibc keeps the message for each thread
  if (library == nullptr) fail("cannot load the code for GPUs: ", dlerror(), ". Mend that, or pass --device cpu.");
  const auto entry = reinterpret_cast<GpuModule* (*)()>(dlsym(library, "gloam_gpu_module"));
  require(entry != nullptr, path.string(), " is not a GPU module of gloam. Check GLOAM_GPU_MODULE.");
  return *entry();
}

}  // namespace

const kernels::cuda::KernelEntry* Gpu::find(std::string_view name, const void* problem) const {
  const kernels::cuda::Card card = without_wgmma_.contains(name) ? before_hopper(facts_.card) : facts_.card;
  for (const kernels::cuda::KernelEntry& kernel : module_.kernels()) {
    if (kernel.problem_name == name && kernel.fits(problem, card)) return &kernel;
  }
  return nullptr;
}

void Gpu::launch(std::string_view name, const void* problem) {
  const kernels::cuda::KernelEntry* kernel = find(name, problem);
  require(kernel != nullptr, "no kernel for ", name, " fits this problem on ", facts_.name,
          ". Pass --kernels reference.");
  ++launches_[name];
  if (!kernel->fits(problem, before_hopper(facts_.card))) on_wgmma_.insert(name);
  try {
    module_.launch(*kernel, problem);
  } catch (const c10::Error& refusal) {
    throw LaunchError(refusal.what_without_backtrace());
  }
}

Gpu::Launches Gpu::apart(const std::function<void()>& work) {
  Launches before = std::exchange(launches_, {});
  work();
  return std::exchange(launches_, std::move(before));
}

bool Gpu::give_up_wgmma(const Launches& problems) {
  bool any = false;
  for (const auto& [name, count] : problems) {
    if (on_wgmma_.erase(name) == 0) continue;
    without_wgmma_.insert(name);
    any = true;
  }
  return any;
}

bool machine_has_gpu() {
  if (environment("GLOAM_GPU_MODULE")) return true;
  const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");  // NOLINT(concurrency-mt-unsafe): empty hides all
  if (visible != nullptr && (*visible == '\0' || *visible == '-')) return false;
  return fs::exists("/dev/nvidiactl") || fs::exists("/dev/dxg");
}

void open_gpu(int64_t local_rank) {
  if (opened != nullptr) return;
  GpuModule& module = load_module();
  const int count = module.device_count();
  require(count > 0, "CUDA finds no GPU. Check nvidia-smi and CUDA_VISIBLE_DEVICES, or pass --device cpu.");
  opened = new Gpu(module, static_cast<int>(local_rank % count));
  // One thread issues all work, in one order, as on the CPU.
  c10::AutogradState::get_tls_state().set_multithreading_enabled(false);
}

Gpu* gpu() { return opened; }

c10::Device compute_device() { return opened != nullptr ? opened->device() : c10::Device(c10::kCPU); }

}  // namespace gloam
