#include "base/process.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstring>
#include <utility>

#include "base/error.h"
#include "base/log.h"

namespace gloam {
namespace {

std::vector<char*> null_terminated(std::vector<std::string>& words) {
  std::vector<char*> pointers;
  pointers.reserve(words.size() + 1);
  for (std::string& word : words) pointers.push_back(word.data());
  pointers.push_back(nullptr);
  return pointers;
}

std::vector<std::string> environment_with(const Environment& additions) {
  std::vector<std::string> entries;
  for (char* const* entry = environ; *entry != nullptr; ++entry) {
    const std::string text = *entry;
    if (!additions.contains(text.substr(0, text.find('=')))) entries.push_back(text);
  }
  for (const auto& [name, value] : additions) entries.push_back(concat(name, "=", value));
  return entries;
}

}  // namespace

pid_t spawn(const std::vector<std::string>& command, const Environment& additions, int channel, int errors,
            Orphan orphan) {
  std::vector<std::string> words = command;
  std::vector<std::string> entries = environment_with(additions);
  const std::vector<char*> arguments = null_terminated(words);
  const std::vector<char*> variables = null_terminated(entries);
  const pid_t parent = getpid();
  const pid_t child = fork();
  require_system(child >= 0, "cannot start ", command.front());
  if (child > 0) return child;

  // Other threads may hold locks, so the child allocates nothing.
  if (orphan == Orphan::kDies) prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (channel >= 0) {
    dup2(channel, STDIN_FILENO);
    dup2(channel, STDOUT_FILENO);
  }
  if (errors >= 0) dup2(errors, STDERR_FILENO);
  if (getppid() == parent) execvpe(arguments[0], arguments.data(), variables.data());
  _exit(127);
}

int wait_for(pid_t child) {
  int status = 0;
  while (waitpid(child, &status, 0) < 0) require_system(errno == EINTR, "cannot wait for a child process");
  return status;
}

std::string describe_exit(int status) {
  if (WIFSIGNALED(status)) {
    return concat("was killed by signal ", WTERMSIG(status), " (", strsignal(WTERMSIG(status)), ")");
  }
  return concat("exited with status ", WEXITSTATUS(status));
}

LineProcess::LineProcess(const std::vector<std::string>& command, const Environment& additions) {
  // A socket and not a pipe, because writing to a closed one can be made to raise no SIGPIPE.
  std::array<int, 2> ends{};
  std::array<int, 2> errors{};
  require_system(
      socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) == 0 && pipe2(errors.data(), O_CLOEXEC) == 0,
      "cannot start ", command.front());
  socket_ = LineSocket(ends[0]);
  errors_ = errors[0];
  child_ = spawn(command, additions, ends[1], errors[1]);
  close(ends[1]);
  close(errors[1]);
}

LineProcess::~LineProcess() {
  if (child_ > 0) {
    kill(child_, SIGKILL);
    waitpid(child_, nullptr, 0);
  }
  close(socket_.descriptor());
  if (errors_ >= 0) close(errors_);
}

// Returns once the socket can be read, and all that the child has written to stderr by then is relayed.
void LineProcess::await_output() {
  while (errors_ >= 0) {
    std::array<pollfd, 2> ends{{{socket_.descriptor(), POLLIN, 0}, {errors_, POLLIN, 0}}};
    if (poll(ends.data(), ends.size(), -1) < 0 && errno == EINTR) continue;
    if (ends[1].revents == 0) break;
    std::array<char, 1U << 12U> chunk{};
    const ssize_t count = read(errors_, chunk.data(), chunk.size());
    if (count <= 0) close(std::exchange(errors_, -1));
    for (const char letter : std::string_view(chunk.data(), std::max<ssize_t>(count, 0))) {
      letter == '\n' ? log::relay(std::exchange(unfinished_error_, {})) : unfinished_error_.push_back(letter);
    }
  }
  if (!unfinished_error_.empty()) log::relay(std::exchange(unfinished_error_, {}));
}

std::string LineProcess::wait() {
  int status = 0;
  waitpid(child_, &status, 0);
  child_ = -1;
  return describe_exit(status);
}

}  // namespace gloam
