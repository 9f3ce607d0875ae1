// The GPU module for NVIDIA's cards. Loading it also loads torch's CUDA library, which registers ATen's operations.
#include <ATen/Context.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAFunctions.h>
#include <c10/cuda/CUDAStream.h>

#include <cstdlib>
#include <iomanip>
#include <sstream>

#include "device/cuda/capability.h"
#include "device/cuda/nccl.h"
#include "device/gpu_module.h"
#include "kernels/cuda/registry.h"

namespace gloam {
namespace {

// Runs repeat bit for bit, and float32 means float32.
void make_arithmetic_exact() {
  at::Context& context = at::globalContext();
  context.setDeterministicAlgorithms(true, /*warn_only=*/false);
  context.setDeterministicFillUninitializedMemory(false);
  context.setAllowTF32CuBLAS(false);
  context.setAllowTF32CuDNN(false);
  context.setAllowBF16ReductionCuBLAS(false);
}

std::string in_hex(const cudaUUID_t& uuid) {
  std::ostringstream text;
  text << std::hex << std::setfill('0');
  for (const char byte : uuid.bytes) text << std::setw(2) << static_cast<int>(static_cast<unsigned char>(byte));
  return text.str();
}

// In its debugging mode, LibTorch warns whenever it synchronises.
class WaitCounter final : public c10::WarningHandler {
 public:
  WaitCounter() { c10::cuda::warning_state().set_sync_debug_mode(c10::cuda::SyncDebugMode::L_WARN); }
  WaitCounter(const WaitCounter&) = delete;
  WaitCounter& operator=(const WaitCounter&) = delete;
  ~WaitCounter() override { c10::cuda::warning_state().set_sync_debug_mode(c10::cuda::SyncDebugMode::L_DISABLED); }

  void process(const c10::Warning& warning) override {
    if (warning.msg().find("synchronizing") == std::string::npos) return WarningHandler::process(warning);
    ++waits_;
  }
  int64_t waits() const { return waits_; }

 private:
  int64_t waits_ = 0;
};

class CudaModule final : public GpuModule {
 public:
  // Defaults that the libraries read when they start. Expandable segments keep micro-batches of changing length from
  // fragmenting the memory.
  CudaModule() {
    // NOLINTBEGIN(concurrency-mt-unsafe): no other thread reads the environment yet
    setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8", /*replace=*/0);
    if (std::getenv("PYTORCH_ALLOC_CONF") == nullptr) {
      setenv("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True", /*replace=*/0);
    }
    // NOLINTEND(concurrency-mt-unsafe)
  }

  int device_count() const override {
    int count = 0;
    const cudaError_t status = cudaGetDeviceCount(&count);
    TORCH_CHECK(status == cudaSuccess || status == cudaErrorNoDevice, "CUDA cannot start: ", cudaGetErrorString(status),
                ". Check the driver with nvidia-smi, or pass --device cpu.");
    return status == cudaSuccess ? count : 0;
  }

  Facts open(int index) override {
    index_ = static_cast<c10::DeviceIndex>(index);
    at::globalContext().lazyInitDevice(c10::kCUDA);
    c10::cuda::set_device(index_);
    make_arithmetic_exact();
    cudaDeviceProp card{};
    C10_CUDA_CHECK(cudaGetDeviceProperties(&card, index));
    TORCH_CHECK(compiled_capability() > 0, "this gloam has no code for ", card.name, ", which is sm_", card.major,
                card.minor, ". It needs sm_80 or later, listed in CMAKE_CUDA_ARCHITECTURES. Or pass --device cpu.");
    return {.device = {c10::kCUDA, index_},
            .name = card.name,
            .card = {compiled_capability(), static_cast<int64_t>(card.sharedMemPerBlockOptin)},
            .multiprocessors = card.multiProcessorCount,
            .memory_bytes = static_cast<int64_t>(card.totalGlobalMem),
            .uuid = in_hex(card.uuid)};
  }

  const std::vector<kernels::cuda::KernelEntry>& kernels() const override { return kernels::cuda::registry(); }

  void launch(const kernels::cuda::KernelEntry& kernel, const void* problem) override {
    try {
      kernel.launch(problem, c10::cuda::getCurrentCUDAStream(index_).stream());
    } catch (const std::runtime_error& refusal) {
      TORCH_CHECK(false, "cannot start the kernel for ", kernel.problem_name, ": ", refusal.what());
    }
    const cudaError_t status = cudaGetLastError();
    TORCH_CHECK(status == cudaSuccess, "cannot start the kernel for ", kernel.problem_name, ": ",
                cudaGetErrorString(status));
  }

  int64_t free_bytes() const override {
    size_t free = 0;
    size_t total = 0;
    C10_CUDA_CHECK(cudaMemGetInfo(&free, &total));
    const auto statistics = c10::cuda::CUDACachingAllocator::getDeviceStats(index_);
    return static_cast<int64_t>(free) + statistics.reserved_bytes[0].current - statistics.allocated_bytes[0].current;
  }

  int64_t peak_bytes() const override {
    return c10::cuda::CUDACachingAllocator::getDeviceStats(index_).allocated_bytes[0].peak;
  }

  int64_t count_waits(const std::function<void()>& work) override {
    WaitCounter counter;
    const c10::WarningUtils::WarningHandlerGuard guard(&counter);
    work();
    return counter.waits();
  }

  std::unique_ptr<Communicator> connect(const c10::intrusive_ptr<c10d::Store>& store, int rank, int size) override {
    return connect_by_nccl(*store, rank, size);
  }

 private:
  c10::DeviceIndex index_ = 0;
};

}  // namespace
}  // namespace gloam

extern "C" gloam::GpuModule* gloam_gpu_module() {
  static auto* const kModule = new gloam::CudaModule;
  return kModule;
}
