// The mock's stand-in for NCCL. It is as strict as NCCL may be, and never times out.
//
//   GLOAM_MOCK_EXCHANGES   a file that gets a line for each call: the rank, and what it does
#pragma once

#include <memory>
#include <string>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include "device/communicator.h"

namespace gloam::mock {

// Returns once all `size` ranks have called it with the same store, and throws if two have the same card.
std::unique_ptr<Communicator> connect_cards(const c10::intrusive_ptr<c10d::Store>& store, int rank, int size,
                                            const std::string& uuid);

}  // namespace gloam::mock
