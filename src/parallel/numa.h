// Keeping each CPU rank of a machine on its own NUMA nodes. Memory is then local too, since a page goes to the node
// that first touches it.
#pragma once

#include <cstdint>
#include <filesystem>
#include <set>

namespace gloam {

using Processors = std::set<int>;

// The processors for one of a machine's ranks, of those `allowed`. `nodes` is /sys/devices/system/node. It is all of
// them unless the ranks and the nodes divide evenly, since some node would otherwise have more threads than cores.
Processors processors_of_rank(const std::filesystem::path& nodes, const Processors& allowed, int64_t ranks,
                              int64_t rank);

// Binds all threads of this process, and says so. A launcher's binding to one node leaves nothing to do.
void bind_to_numa_nodes(int64_t ranks, int64_t rank);

}  // namespace gloam
