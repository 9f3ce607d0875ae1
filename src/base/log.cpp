#include "base/log.h"

#include <sys/ioctl.h>
#include <unistd.h>

#include <iostream>
#include <mutex>
#include <set>
#include <utility>

#include "base/printable.h"

namespace gloam::log {
namespace {

constexpr std::string_view kClearLine = "\r\033[K";

std::mutex mutex;  // for both of these, and for stderr
bool silenced = false;
bool status_shown = false;

void replace_status(std::string_view text) {
  // One write, so that the lines of several processes do not interleave.
  std::cerr << concat(std::exchange(status_shown, false) ? kClearLine : "", printable(text)) << std::flush;
}

}  // namespace

void set_quiet(bool quiet) {
  const std::scoped_lock lock(mutex);
  if (quiet && status_shown) replace_status("");
  silenced = quiet;
}

int terminal_columns() {
  winsize window{};
  if (ioctl(STDERR_FILENO, TIOCGWINSZ, &window) != 0) return 0;
  return window.ws_col > 0 ? window.ws_col : 80;
}

void status(std::string_view text) {
  const std::scoped_lock lock(mutex);
  if (silenced || terminal_columns() == 0) return;
  replace_status(text);
  status_shown = !text.empty();
}

void write_line(std::string_view text) {
  const std::scoped_lock lock(mutex);
  if (!silenced) replace_status(concat(text, "\n"));
}

void relay(std::string_view line) {
  const std::scoped_lock lock(mutex);
  replace_status(concat(line, "\n"));
}

void warning_once(const std::string& text) {
  static std::set<std::string> given;
  std::unique_lock lock(mutex);
  if (!given.insert(text).second) return;
  lock.unlock();
  warning(text);
}

void error(std::string_view text) { relay(concat("gloam: error: ", text)); }

}  // namespace gloam::log
