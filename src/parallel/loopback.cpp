#include "parallel/loopback.h"

#include <netinet/in.h>
#include <sys/socket.h>

#include <regex>

#include "base/error.h"
#include "base/files.h"
#include "base/machine.h"

namespace gloam {

bool names_loopback(const std::string& host) {
  static const std::regex kNames(R"(localhost|::1|127(\.\d{1,3}){3})", std::regex::icase);
  return std::regex_match(host, kNames);
}

std::string loopback_identity() {
  return concat(host_name(), read_file("/proc/sys/kernel/random/boot_id"),
                fs::read_symlink("/proc/self/ns/net").string());
}

// c10d's own socket would listen on every address.
c10::intrusive_ptr<c10d::TCPStore> host_loopback_store(uint16_t port, std::chrono::milliseconds timeout) {
  sockaddr_in address{};
  address.sin_family = AF_INET;
  address.sin_port = htons(port);
  address.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
  auto* generic = reinterpret_cast<sockaddr*>(&address);
  socklen_t length = sizeof address;
  const int listener = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
  const int reuse = 1;  // or the closed connections of the last run would hold the port for a minute
  require_system(setsockopt(listener, SOL_SOCKET, SO_REUSEADDR, &reuse, sizeof reuse) == 0 &&
                     bind(listener, generic, length) == 0 && listen(listener, SOMAXCONN) == 0 &&
                     getsockname(listener, generic, &length) == 0,
                 "cannot listen on ", kLoopback, port == 0 ? "" : concat(":", port, ", which MASTER_PORT chooses"));
  c10d::TCPStoreOptions options;
  options.port = ntohs(address.sin_port);
  options.isServer = true;
  options.waitWorkers = false;
  options.timeout = timeout;
  options.masterListenFd = listener;
  return c10::make_intrusive<c10d::TCPStore>(kLoopback, options);
}

}  // namespace gloam
