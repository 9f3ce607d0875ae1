// Failures that the user reads. A message says what was wrong, where, and what to do next.
#pragma once

#include <cerrno>
#include <stdexcept>
#include <system_error>

#include "base/text.h"

namespace gloam {

class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// A wrong command line or recipe, which ends the program with status 2.
class UsageError : public Error {
 public:
  using Error::Error;
};

template <typename Kind = Error, typename... Parts>
[[noreturn]] void fail(const Parts&... parts) {
  throw Kind(concat(parts...));
}

template <typename Kind = Error, typename... Parts>
void require(bool condition, const Parts&... parts) {
  if (!condition) fail<Kind>(parts...);
}

// For system calls: the message ends with the reason that errno gives.
template <typename... Parts>
void require_system(bool condition, const Parts&... parts) {
  if (condition) return;
  const std::string reason = std::generic_category().message(errno);
  fail(parts..., ": ", reason);
}

}  // namespace gloam
