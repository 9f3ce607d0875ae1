#include "base/machine.h"

#include <dlfcn.h>
#include <link.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <fstream>
#include <sstream>

#include "base/error.h"
#include "base/files.h"

namespace gloam {
namespace {

// The number after `key` on the first line that starts with it.
std::optional<int64_t> read_number(const fs::path& path, std::string_view key = "") {
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    int64_t number = 0;
    if (line.starts_with(key) && std::istringstream(line.substr(key.size())) >> number) return number;
  }
  return std::nullopt;
}

// This process's control group (version 2), relative to the root of the hierarchy.
fs::path control_group() {
  std::ifstream file("/proc/self/cgroup");
  for (std::string line; std::getline(file, line);) {
    if (line.starts_with("0::/")) return line.substr(4);
  }
  return {};
}

// That line of /proc/meminfo, within the limits of the control groups, from which what they use may be taken off.
int64_t memory_bytes(const char* line, bool less_used) {
  int64_t bytes = read_number("/proc/meminfo", line).value_or(0) * 1024;
  for (fs::path group = control_group();; group = group.parent_path()) {
    const fs::path folder = "/sys/fs/cgroup" / group;
    if (const auto limit = read_number(folder / "memory.max")) {
      bytes = std::min(bytes, *limit - (less_used ? read_number(folder / "memory.stat", "anon ").value_or(0) : 0));
    }
    if (group.empty()) return bytes;
  }
}

}  // namespace

int64_t available_memory_bytes() { return memory_bytes("MemAvailable:", /*less_used=*/true); }

int64_t total_memory_bytes() { return memory_bytes("MemTotal:", /*less_used=*/false); }

int64_t peak_memory_bytes() { return read_number("/proc/self/status", "VmHWM:").value_or(0) * 1024; }

std::chrono::nanoseconds time_waiting_for_cores() {
  std::chrono::nanoseconds all{};
  std::error_code error;
  for (fs::directory_iterator thread("/proc/self/task", error), end; thread != end; thread.increment(error)) {
    int64_t running = 0;
    int64_t waiting = 0;
    std::ifstream(thread->path() / "schedstat") >> running >> waiting;
    all += std::chrono::nanoseconds(waiting);
  }
  return all;
}

std::optional<std::string> environment(const char* name) {
  const char* value = std::getenv(name);
  if (value == nullptr || *value == '\0') return std::nullopt;
  return value;
}

std::string host_name() {
  std::array<char, 256> name{};
  gethostname(name.data(), name.size() - 1);
  return name.data();
}

fs::path own_folder() {
  Dl_info symbol{};
  link_map* object = nullptr;
  dladdr1(reinterpret_cast<void*>(&own_folder), &symbol, reinterpret_cast<void**>(&object), RTLD_DL_LINKMAP);
  const bool is_program = *object->l_name == '\0';
  // The program's file may have been replaced since it started, as by an upgrade.
  return (is_program ? std::filesystem::read_symlink("/proc/self/exe") : std::filesystem::canonical(object->l_name))
      .parent_path();
}

fs::path cache_folder(const char* name) {
  if (const auto chosen = environment("GLOAM_CACHE")) {
    require(!chosen->starts_with('~'), "GLOAM_CACHE is ", *chosen,
            ", in which no shell has replaced the ~. Use $HOME.");
    return fs::path(*chosen) / name;
  }
  const fs::path home = environment("HOME").value_or(fs::temp_directory_path());
  return fs::path(environment("XDG_CACHE_HOME").value_or(home / ".cache")) / "gloam" / name;
}

}  // namespace gloam
