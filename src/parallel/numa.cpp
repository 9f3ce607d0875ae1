#include "parallel/numa.h"

#include <sched.h>

#include <map>

#include "base/files.h"
#include "base/log.h"
#include "base/machine.h"
#include "base/range.h"

namespace gloam {
namespace {

// Of the entries that are this word and then a number.
std::map<int, fs::path> numbered_entries(const fs::path& folder, const std::string& word) {
  std::map<int, fs::path> entries;
  std::error_code absent;
  for (const fs::path& entry : fs::directory_iterator(folder, absent)) {
    const std::string name = entry.filename();
    if (name.size() > word.size() && name.starts_with(word) && std::isdigit(name[word.size()]) != 0) {
      entries.emplace(std::stoi(name.substr(word.size())), entry);
    }
  }
  return entries;
}

}  // namespace

Processors processors_of_rank(const fs::path& nodes, const Processors& allowed, int64_t ranks, int64_t rank) {
  std::vector<Processors> in_reach;
  for (const auto& [number, node] : numbered_entries(nodes, "node")) {
    Processors own;
    for (const auto& [processor, link] : numbered_entries(node, "cpu")) {
      if (allowed.contains(processor)) own.insert(processor);
    }
    if (!own.empty()) in_reach.push_back(own);
  }
  const int64_t count = std::ssize(in_reach);
  const auto is_like_first = [&](const Processors& node) { return node.size() == in_reach.front().size(); };
  if (count < 2 || (ranks % count != 0 && count % ranks != 0) || !std::ranges::all_of(in_reach, is_like_first)) {
    return allowed;
  }
  Processors processors;
  for (int64_t node = rank * count / ranks; node < ceil_div((rank + 1) * count, ranks); ++node) {
    processors.merge(in_reach[node]);
  }
  return processors;
}

void bind_to_numa_nodes(const World& world) {
  if (world.size() == 1) return;
  cpu_set_t mask{};
  sched_getaffinity(0, sizeof mask, &mask);  // a machine with too many processors for the mask leaves it empty
  Processors allowed;
  std::string place = host_name();
  for (int processor = 0; processor < CPU_SETSIZE; ++processor) {
    if (!CPU_ISSET(processor, &mask)) continue;
    allowed.insert(processor);
    place += concat(" ", processor);
  }
  const int64_t ranks = world.ranks_on_machine();
  if (std::ranges::count(world.all().all_gather(place), place) < ranks) return;
  const Processors own = processors_of_rank("/sys/devices/system/node", allowed, ranks, world.rank_on_machine());
  if (own == allowed) return;
  CPU_ZERO(&mask);
  for (const int processor : own) CPU_SET(processor, &mask);
  // A thread may have ended meanwhile. Later ones inherit the binding.
  for (const auto& [thread, folder] : numbered_entries("/proc/self/task", "")) {
    sched_setaffinity(thread, sizeof mask, &mask);
  }
  log::info("Each rank is bound to its NUMA nodes, with ", counted(std::ssize(own), "processor"), " there.");
}

}  // namespace gloam
