// Messages and progress, on stderr, made printable. Results go to stdout and do not pass through here.
#pragma once

#include <string_view>

#include "base/text.h"

namespace gloam::log {

// Only one rank of a run speaks. Errors and relayed lines are always written.
void set_quiet(bool quiet);

// The width of the terminal on stderr, or 0 when stderr is not one.
int terminal_columns();

// A line that the next message or status replaces. An empty one clears it. Only a terminal gets it.
void status(std::string_view text);

void write_line(std::string_view text);
void error(std::string_view text);

// A line that a child process wrote to its stderr.
void relay(std::string_view line);

template <typename... Parts>
void info(const Parts&... parts) {
  write_line(concat(parts...));
}

template <typename... Parts>
void warning(const Parts&... parts) {
  write_line(concat("warning: ", parts...));
}

// For what a loop would say each time round.
void warning_once(const std::string& text);

}  // namespace gloam::log
