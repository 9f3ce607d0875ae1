// The communicator on NCCL's C interface, which unlike torch's wrapper of it is the same in every release of torch.
#pragma once

#include <memory>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include "device/communicator.h"

namespace gloam {

// On the current device. Returns once all `size` ranks have called it with the same store.
std::unique_ptr<Communicator> connect_by_nccl(c10d::Store& store, int rank, int size);

}  // namespace gloam
