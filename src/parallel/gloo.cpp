#include "parallel/gloo.h"

#include <netdb.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>

#define USE_C10D_GLOO
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>

#include "base/machine.h"

namespace gloam {
namespace {

// This machine's address on the route to `host`. Its own name often resolves to the loopback, which others cannot use.
std::string address_facing(const std::string& host) {
  addrinfo wanted{};
  wanted.ai_socktype = SOCK_DGRAM;  // connecting a datagram socket picks the route, and sends nothing
  addrinfo* found = nullptr;
  const int status = getaddrinfo(host.c_str(), "1", &wanted, &found);
  require(status == 0, "cannot resolve MASTER_ADDR ", host, ": ", gai_strerror(status));
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(found, freeaddrinfo);

  for (const addrinfo* target = found; target != nullptr; target = target->ai_next) {
    sockaddr_storage storage{};
    auto* own = reinterpret_cast<sockaddr*>(&storage);
    socklen_t length = sizeof storage;
    std::array<char, NI_MAXHOST> text{};
    const int probe = socket(target->ai_family, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    const bool routed = connect(probe, target->ai_addr, target->ai_addrlen) == 0 &&
                        getsockname(probe, own, &length) == 0 &&
                        getnameinfo(own, length, text.data(), text.size(), nullptr, 0, NI_NUMERICHOST) == 0;
    close(probe);
    if (routed) return text.data();
  }
  fail("there is no route to MASTER_ADDR ", host, ". Set GLOO_SOCKET_IFNAME to the interface that the ranks share.");
}

}  // namespace

Connector gloo_connector(const std::string& master, std::chrono::milliseconds timeout) {
  using Gloo = c10d::ProcessGroupGloo;
  std::vector<std::shared_ptr<gloo::transport::Device>> devices;
  if (const auto interfaces = environment("GLOO_SOCKET_IFNAME")) {
    for (const std::string& name : split(*interfaces, ',')) {
      try {
        devices.push_back(Gloo::createDeviceForInterface(name));
      } catch (const std::exception&) {
        fail("GLOO_SOCKET_IFNAME names ", name, ", but this machine has no such interface with an address.");
      }
    }
  } else {
    devices.push_back(Gloo::createDeviceForHostname(address_facing(master)));
  }
  return [devices, timeout](const Store& store, int rank, int size) {
    const auto options = Gloo::Options::create(timeout);
    options->devices = devices;
    const auto backend = c10::make_intrusive<Gloo>(store, rank, size, options);
    return Group(std::shared_ptr<c10d::Backend>(backend.get(), [backend](c10d::Backend*) {}));
  };
}

}  // namespace gloam
