// Ranks that can all reach each other on the loopback listen nowhere else, since their traffic is not authenticated.
#pragma once

#include <string>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

namespace gloam {

inline constexpr const char* kLoopback = "127.0.0.1";

// By its spelling. A machine's own name does not count: it may resolve to the loopback here, and to this machine's
// address elsewhere.
bool names_loopback(const std::string& host);

// The same for two processes that share a loopback. A host name is not enough: containers may have one name and
// several networks.
std::string loopback_identity();

// A store that only this machine can reach. Port 0 takes a free one.
c10::intrusive_ptr<c10d::TCPStore> host_loopback_store(
    uint16_t port, std::chrono::milliseconds timeout = c10d::Store::kDefaultTimeout);

}  // namespace gloam
