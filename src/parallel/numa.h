// Keeping each CPU rank of a machine on its own NUMA nodes. What it allocates is then local too, since a page goes to
// the node that first touches it. Mapped weights are shared, and may lie on any node.
#pragma once

#include <cstdint>
#include <filesystem>
#include <set>

#include "parallel/world.h"

namespace gloam {

using Processors = std::set<int>;

// The processors for one of a machine's ranks, of those `allowed`. `nodes` is /sys/devices/system/node. It is all of
// them unless the ranks and the nodes divide evenly, since some node would otherwise have more threads than cores.
Processors processors_of_rank(const std::filesystem::path& nodes, const Processors& allowed, int64_t ranks,
                              int64_t rank);

// On every rank. Binds all threads of this process, and says so. A launcher that has given a machine's ranks different
// processors has done that already.
void bind_to_numa_nodes(const World& world);

}  // namespace gloam
