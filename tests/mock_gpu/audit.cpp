#include "mock_gpu/audit.h"

#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <system_error>

#include "emulator/grid.h"
#include "mock_gpu/memory.h"

namespace gloam::mock {
namespace {

constexpr int kOrdersWithAllBarriers = 2;
constexpr int kOrdersWithoutOne = 24;
constexpr unsigned kSecondsUntilHung = 120;

// All of the device's memory.
class Snapshot {
 public:
  Snapshot() {
    for (const std::span<char> memory : device_allocations()) {
      parts_.push_back({memory, {memory.begin(), memory.end()}});
    }
  }

  void restore() const {
    for (const Part& part : parts_) std::ranges::copy(part.saved, part.memory.begin());
  }

  bool is_current() const {
    return std::ranges::all_of(parts_, [](const Part& part) { return std::ranges::equal(part.saved, part.memory); });
  }

 private:
  struct Part {
    std::span<char> memory;
    std::vector<char> saved;
  };

  std::vector<Part> parts_;
};

// A kernel that lacks a barrier may write anywhere, crash or hang, so it gets a process of its own.
bool holds_in_child(const std::function<bool()>& claim) {
  const pid_t child = fork();
  if (child < 0) throw std::system_error(errno, std::generic_category(), "fork");
  if (child == 0) {
    const rlimit no_core{0, 0};
    setrlimit(RLIMIT_CORE, &no_core);
    close(STDERR_FILENO);
    alarm(kSecondsUntilHung);
    try {
      _exit(claim() ? 0 : 1);
    } catch (const emulator::Fault&) {
      _exit(1);
    }
  }
  int status = 0;
  if (waitpid(child, &status, 0) < 0) throw std::system_error(errno, std::generic_category(), "waitpid");
  return status == 0;
}

}  // namespace

void audit_launch(const std::function<void()>& launch, BarrierNeeds& needs) {
  static std::set<emulator::Site> barriers;
  barriers.clear();
  emulator::Settings& settings = emulator::settings();
  const Snapshot before;
  settings.barriers = &barriers;
  launch();
  settings.barriers = nullptr;
  const Snapshot after;

  const auto is_unchanged = [&](std::optional<emulator::Site> dropped, int orders) {
    return holds_in_child([&] {
      settings.dropped = dropped;
      for (int order = 0; order < orders; ++order) {
        ++settings.seed;
        before.restore();
        launch();
        if (!after.is_current()) return false;
      }
      return true;
    });
  };
  if (!is_unchanged(std::nullopt, kOrdersWithAllBarriers)) {
    throw emulator::Fault("what it writes depends on the order of its threads");
  }
  for (const emulator::Site site : barriers) {
    bool& needed = needs[site.text()];
    needed = needed || !is_unchanged(site, kOrdersWithoutOne);
  }
}

}  // namespace gloam::mock
