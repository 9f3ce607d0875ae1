// The Gloo backend, which connects ranks on CPUs.
#pragma once

#include <chrono>
#include <functional>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include "parallel/group.h"

namespace gloam {

using Store = c10::intrusive_ptr<c10d::Store>;

// Connects the `size` ranks that call it with the same store, and returns once they all have.
using Connector = std::function<Group(const Store& store, int rank, int size)>;

// Its groups listen on the interface that GLOO_SOCKET_IFNAME names, or else on the one that leads to `master`.
Connector gloo_connector(const std::string& master, std::chrono::milliseconds timeout);

}  // namespace gloam
