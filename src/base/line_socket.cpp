#include "base/line_socket.h"

#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <cerrno>

namespace gloam {

void LineSocket::write_line(const std::string& line) const {
  const std::string text = line + "\n";
  for (std::string_view rest = text; !rest.empty();) {
    const ssize_t sent = send(descriptor_, rest.data(), rest.size(), MSG_NOSIGNAL);
    if (sent < 0 && errno != EINTR) return;
    if (sent > 0) rest.remove_prefix(sent);
  }
}

std::optional<std::string> LineSocket::read_line(const std::function<void()>& await) {
  size_t end = buffer_.find('\n', consumed_);
  while (end == std::string::npos) {
    buffer_.erase(0, consumed_);
    consumed_ = 0;
    if (await) await();
    std::array<char, 1U << 16U> chunk{};
    const ssize_t count = read(descriptor_, chunk.data(), chunk.size());
    if (count < 0 && errno == EINTR) continue;
    if (count <= 0) return std::nullopt;
    buffer_.append(chunk.data(), count);
    end = buffer_.find('\n', buffer_.size() - count);
  }
  std::string line = buffer_.substr(consumed_, end - consumed_);
  consumed_ = end + 1;
  return line;
}

bool LineSocket::has_input() const {
  pollfd end{descriptor_, POLLIN, 0};
  return consumed_ < buffer_.size() || poll(&end, 1, 0) > 0;
}

}  // namespace gloam
