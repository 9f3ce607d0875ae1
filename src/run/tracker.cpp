#include "run/tracker.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <csignal>

#include "base/error.h"
#include "base/log.h"
#include "data/text_worker.h"

namespace gloam {
namespace {

constexpr double kSecondsToClose = 120;
constexpr double kSecondsToCloseOnStop = 15;  // a scheduler may be about to kill the job
constexpr size_t kMostUnsentBytes = size_t{64} << 20U;

}  // namespace

Tracker::Tracker(std::string name, const Json& opening) : name_(std::move(name)), unsent_(to_line(opening) + "\n") {
  try {
    start(opening.at("folder").get<std::string>());
    exchange();
  } catch (const std::exception& error) {
    give_up(error.what());
  }
}

Tracker::~Tracker() {
  try {
    end(Outcome::kFailed);
    await_close();
  } catch (const std::exception&) {  // NOLINT(*-empty-catch): the run has its own error to report
  }
}

void Tracker::start(const fs::path& folder) {
  fs::create_directories(folder);
  log_ = folder / (name_ + ".log");
  const File log(log_, O_WRONLY | O_CREAT | O_APPEND);
  std::array<int, 2> ends{};
  require_system(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) == 0, "cannot start its client");
  channel_ = ends[0];
  const auto [command, environment] = python_module("gloam_worker.trackers", {name_});
  child_ = spawn(command, environment, ends[1], log.descriptor(), Orphan::kEndsItself);
  ::close(ends[1]);
}

void Tracker::add(int64_t step, const std::vector<std::pair<std::string, double>>& scalars) {
  if (channel_ < 0 || scalars.empty()) return;
  Json line{{"step", step}};
  for (const auto& [name, value] : scalars) line["scalars"][name] = value;
  unsent_ += to_line(line) + "\n";
  exchange();
  if (unsent_.size() > kMostUnsentBytes) give_up("its client has stopped reading");
}

void Tracker::exchange() {
  const ssize_t sent = send(channel_, unsent_.data(), unsent_.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
  unsent_.erase(0, std::max<ssize_t>(sent, 0));
  while (channel_ >= 0) {
    std::array<char, 1U << 12U> chunk{};
    const ssize_t count = recv(channel_, chunk.data(), chunk.size(), MSG_DONTWAIT);
    if (count < 0 && (errno == EAGAIN || errno == EINTR)) return;
    if (count <= 0) return on_end();
    for (const char letter : std::string_view(chunk.data(), count)) {
      letter == '\n' ? show(std::exchange(unread_, {})) : unread_.push_back(letter);
    }
  }
}

void Tracker::on_end() {
  const int status = stop();
  if (status != 0 || !outcome_) give_up("its client " + describe_exit(status));
}

void Tracker::show(const std::string& line) {
  const Json reply = Json::parse(line, nullptr, /*allow_exceptions=*/false);
  const auto has = [&](const char* key) { return reply.contains(key) && reply[key].is_string(); };
  if (has("note")) log::info(name_, ": ", reply["note"].get<std::string>());
  if (has("error")) give_up(reply["error"]);
}

void Tracker::end(Outcome outcome) {
  if (channel_ < 0 || outcome_) return;
  constexpr std::array kWords{"finished", "stopped", "failed"};
  unsent_ += to_line({{"end", kWords.at(static_cast<size_t>(outcome))}}) + "\n";
  outcome_ = outcome;
  since_end_ = Stopwatch();
  exchange();
}

void Tracker::await_close() {
  for (; channel_ >= 0; exchange()) {
    if (outcome_ == Outcome::kStopped && unsent_.empty() && since_end_.seconds() > kSecondsToCloseOnStop) {
      log::info(name_, ": its client is still sending, and goes on for up to two minutes after this run.");
      child_ = -1;
      stop();
      return;
    }
    if (since_end_.seconds() > kSecondsToClose) {
      return give_up(concat("its client has not closed in ", kSecondsToClose, " seconds"));
    }
    pollfd socket{channel_, static_cast<int16_t>(unsent_.empty() ? POLLIN : POLLOUT), 0};
    poll(&socket, 1, /*milliseconds=*/1000);
  }
}

void Tracker::give_up(const std::string& reason) {
  log::warning("--report-to ", name_, " has failed: ", reason, reason.ends_with('.') ? "" : ".",
               " The run is not affected, and metrics.jsonl has all its steps.",
               log_.empty() ? "" : concat(" The client's own output is in ", log_.string(), "."));
  stop();
}

int Tracker::stop() {
  if (channel_ >= 0) ::close(std::exchange(channel_, -1));
  unsent_.clear();
  if (child_ < 0) return 0;
  kill(child_, SIGKILL);  // one that is ending keeps its own status
  return wait_for(std::exchange(child_, -1));
}

}  // namespace gloam
