// Child processes. None outlives this one, unless it is started to.
#pragma once

#include <sys/types.h>

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "base/line_socket.h"

namespace gloam {

using Environment = std::map<std::string, std::string>;

enum class Orphan : uint8_t { kDies, kEndsItself };

// Starts `command` with `additions` to this process's environment. A `channel` becomes its stdin and stdout, and
// `errors` its stderr.
pid_t spawn(const std::vector<std::string>& command, const Environment& additions, int channel = -1, int errors = -1,
            Orphan orphan = Orphan::kDies);

// Returns the child's status, as waitpid(2) gives it.
int wait_for(pid_t child);

// "exited with status 3" or "was killed by signal 9 (Killed)", from a status of waitpid(2).
std::string describe_exit(int status);

// A child that is spoken to in lines. Its stderr may quote the user's data, and so goes through the log.
class LineProcess {
 public:
  LineProcess(const std::vector<std::string>& command, const Environment& additions);
  LineProcess(const LineProcess&) = delete;
  LineProcess& operator=(const LineProcess&) = delete;
  ~LineProcess();

  void write_line(const std::string& line) const { socket_.write_line(line); }
  std::optional<std::string> read_line() {
    return socket_.read_line([this] { await_output(); });
  }

  // Waits for the child and describes its end.
  std::string wait();

 private:
  void await_output();

  pid_t child_ = -1;
  LineSocket socket_;
  int errors_ = -1;
  std::string unfinished_error_;
};

}  // namespace gloam
