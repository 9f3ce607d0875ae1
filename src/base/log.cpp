#include "base/log.h"

#include <sys/ioctl.h>
#include <unistd.h>

#include <atomic>
#include <iostream>

namespace gloam::log {
namespace {

std::atomic<bool> silenced = false;
std::atomic<bool> status_shown = false;

void replace_status(std::string_view text) {
  // One write, so that the lines of several processes do not interleave.
  std::cerr << concat(status_shown.exchange(false) ? "\r\033[K" : "", text) << std::flush;
}

}  // namespace

void set_quiet(bool quiet) { silenced = quiet; }

int terminal_columns() {
  winsize window{};
  if (ioctl(STDERR_FILENO, TIOCGWINSZ, &window) != 0) return 0;
  return window.ws_col > 0 ? window.ws_col : 80;
}

void status(std::string_view text) {
  if (silenced) return;
  replace_status(text);
  status_shown = !text.empty();
}

void write_line(std::string_view text) {
  if (!silenced) replace_status(concat(text, "\n"));
}

void error(std::string_view text) { replace_status(concat("gloam: error: ", text, "\n")); }

}  // namespace gloam::log
