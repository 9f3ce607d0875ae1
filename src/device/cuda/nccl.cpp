#include "device/cuda/nccl.h"

#include <c10/cuda/CUDAStream.h>
#include <nccl.h>

#include <cstring>

namespace gloam {
namespace {

void expect_success(ncclResult_t result, const char* action) {
  TORCH_CHECK(result == ncclSuccess, "NCCL cannot ", action, ": ", ncclGetErrorString(result), ". ",
              ncclGetLastError(nullptr), " Set NCCL_DEBUG=INFO to see more.");
}

ncclDataType_t type_of(const at::Tensor& values) {
  switch (values.scalar_type()) {
    case at::kInt: return ncclInt32;
    case at::kLong: return ncclInt64;
    case at::kBFloat16: return ncclBfloat16;
    case at::kFloat: return ncclFloat32;
    case at::kDouble: return ncclFloat64;
    default: TORCH_CHECK(false, "cannot reduce ", values.scalar_type(), " between GPUs. Please report this.");
  }
}

cudaStream_t handle_of(c10::Stream stream) { return c10::cuda::CUDAStream(stream).stream(); }

// Its handle is left to the end of the process: ncclCommDestroy may wait for ranks that are gone.
class Nccl final : public Communicator {
 public:
  Nccl(const ncclUniqueId& id, int rank, int size) {
    expect_success(ncclCommInitRank(&handle_, size, id, rank), "connect the GPUs");
  }

  void all_reduce(const at::Tensor& values, Reduction reduction, c10::Stream stream) override {
    expect_success(ncclAllReduce(values.const_data_ptr(), values.data_ptr(), values.numel(), type_of(values),
                                 reduction == Reduction::kSum ? ncclSum : ncclMax, handle_, handle_of(stream)),
                   "start an all-reduce");
  }

  void all_gather(const at::Tensor& own, const at::Tensor& all, c10::Stream stream) override {
    expect_success(
        ncclAllGather(own.const_data_ptr(), all.data_ptr(), own.nbytes(), ncclUint8, handle_, handle_of(stream)),
        "start an all-gather");
  }

  void exchange(const Messages& sent, const Messages& received, c10::Stream stream) override {
    expect_success(ncclGroupStart(), "start an exchange");
    for (const auto& [bytes, peer] : sent) {
      expect_success(ncclSend(bytes.const_data_ptr(), bytes.nbytes(), ncclUint8, peer, handle_, handle_of(stream)),
                     "send");
    }
    for (const auto& [bytes, peer] : received) {
      expect_success(ncclRecv(bytes.data_ptr(), bytes.nbytes(), ncclUint8, peer, handle_, handle_of(stream)),
                     "receive");
    }
    expect_success(ncclGroupEnd(), "start an exchange");
  }

  void check() const override {
    ncclResult_t state = ncclSuccess;
    expect_success(ncclCommGetAsyncError(handle_, &state), "report on an exchange");
    expect_success(state, "finish an exchange");
  }

 private:
  ncclComm_t handle_ = nullptr;
};

}  // namespace

std::unique_ptr<Communicator> connect_by_nccl(c10d::Store& store, int rank, int size) {
  ncclUniqueId id{};
  if (rank == 0) {
    expect_success(ncclGetUniqueId(&id), "listen for the other ranks");
    store.set("id", std::string(id.internal, sizeof id.internal));
  } else {
    std::memcpy(id.internal, store.get("id").data(), sizeof id.internal);
  }
  return std::make_unique<Nccl>(id, rank, size);
}

}  // namespace gloam
