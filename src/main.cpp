#include <unistd.h>

#include <array>
#include <climits>
#include <cstdlib>
#include <string>
#include <vector>

#include "cli/commands.h"

namespace {

// By default an idle OpenMP thread spins for milliseconds. If another program takes one of the cores, every parallel
// loop then waits out a time slice, and a small model trains twenty times slower. The runtime reads its setting from
// the environment as it loads, so the program starts itself again with a short spin, before any library has begun.
void restart_with_short_spin(int /*count*/, char** arguments, char** variables) {
  static constinit std::array<char, 32> spin{"GOMP_SPINCOUNT=3000"};
  constexpr size_t kMostVariables = 1U << 14U;
  static constinit std::array<char*, kMostVariables> extended{spin.data()};
  for (size_t index = 0; variables[index] != nullptr; ++index) {
    const std::string_view variable = variables[index];
    if (variable.starts_with("GOMP_SPINCOUNT=") || variable.starts_with("OMP_WAIT_POLICY=")) return;
    if (index + 2 == kMostVariables) return;
    extended[index + 1] = variables[index];
  }
  std::array<char, PATH_MAX> program{};
  if (readlink("/proc/self/exe", program.data(), program.size() - 1) > 0) {
    execve(program.data(), arguments, extended.data());
  }
}

[[gnu::section(".preinit_array"), gnu::used]] constexpr auto kBeforeLibraries = &restart_with_short_spin;

}  // namespace

int main(int argc, char** argv) {
  const int status = gloam::cli::run({argv + 1, argv + argc});
  // A command has closed its files and flushed its output. LibTorch would now unregister its operators one by one,
  // which takes nearly as long as its start.
  std::quick_exit(status);
}
