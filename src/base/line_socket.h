// Lines of text over a stream socket, which this class does not own.
#pragma once

#include <functional>
#include <optional>
#include <string>

namespace gloam {

class LineSocket {
 public:
  explicit LineSocket(int descriptor = -1) : descriptor_(descriptor) {}

  int descriptor() const { return descriptor_; }

  // An end that has gone takes nothing, which the next `read_line` shows.
  void write_line(const std::string& line) const;

  // Nothing, once the other end has closed. `await` runs before each read that may block.
  std::optional<std::string> read_line(const std::function<void()>& await = nullptr);

  // Whether the other end has begun another line, or has closed.
  bool has_input() const;

 private:
  int descriptor_;
  std::string buffer_;
  size_t consumed_ = 0;
};

}  // namespace gloam
