#include "emulator/grid.h"

#include <algorithm>
#include <limits>
#include <mutex>
#include <numeric>

#include "emulator/block.h"
#include "emulator/copies.h"

namespace gloam::emulator {

Settings& settings() {
  static Settings chosen;
  return chosen;
}

void run(const Grid& grid) {
  static std::mutex one_at_a_time;
  const std::scoped_lock lock(one_at_a_time);
  if (grid.blocks > std::numeric_limits<int>::max()) throw Fault("a grid has fewer than 2^31 blocks");

  std::vector<int> order(grid.blocks);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::shuffle(order, std::mt19937_64(settings().seed));
  Block block(grid);
  for (const int index : order) {
    Copies::current().reset(grid.threads);
    block.run(index, settings().seed);
  }
}

}  // namespace gloam::emulator
