// Running a kernel's blocks on the host, and what a test may choose about it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <set>
#include <stdexcept>
#include <string>
#include <string_view>

namespace gloam::emulator {

// A line of a kernel's source. As a default argument, it is the line of the call.
struct Site {
  const char* file;
  int line;

  static Site here(const char* file = __builtin_FILE(), int line = __builtin_LINE()) { return {file, line}; }

  std::string text() const { return std::string(file) + ":" + std::to_string(line); }

  bool operator==(const Site& other) const { return line == other.line && std::string_view(file) == other.file; }
  bool operator<(const Site& other) const {
    return line != other.line ? line < other.line : std::string_view(file) < other.file;
  }
};

struct Settings {
  // Decides the order of blocks, warps and lanes, and when copies land. Each block of a launch draws its own.
  uint64_t seed = 0;
  // A barrier, or a wait for copies or for a phase, that is skipped.
  std::optional<Site> dropped;
  // If not null, it collects all such sites that are passed, but for those of sync_warp: here, unlike on a card, every
  // instruction of a whole warp orders its lanes' accesses too, so the need for these does not always show.
  std::set<Site>* barriers = nullptr;
};

Settings& settings();

// What would hang a card, fault on it, or be undefined there.
class Fault : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

struct Grid {
  int64_t blocks = 0;
  int threads = 0;
  size_t shared_bytes = 0;
  std::function<void(void* shared)> run_thread;
};

// Runs one block after another, and throws the first Fault.
void run(const Grid& grid);

}  // namespace gloam::emulator
