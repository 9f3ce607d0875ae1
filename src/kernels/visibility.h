// Which keys each query of a packed micro-batch may see.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

#include "base/range.h"

namespace gloam::kernels {

// Queries at consecutive positions of one sample. The query at position p sees the keys of positions 0 to p.
struct Run {
  Range rows;             // among the queries
  int64_t position = 0;   // of the first query
  int64_t first_key = 0;  // the row of position 0 among the keys

  int64_t position_of(int64_t row) const { return position + row - rows.begin; }
  int64_t reach() const { return position + rows.size(); }  // how many keys the last query sees

  Run part(Range part_rows) const { return {part_rows, position_of(part_rows.begin), first_key}; }
};

// The runs, cut into blocks of at most `size` queries.
inline std::vector<Run> blocks_of(std::span<const Run> runs, int64_t size) {
  std::vector<Run> blocks;
  for (const Run& run : runs) {
    for (const Range rows : pieces(run.rows, size)) blocks.push_back(run.part(rows));
  }
  return blocks;
}

// [queries, slots]: the positions that each query attends to, ascending, and then -1 in the unused slots.
// With no data, every query attends to all that it sees.
struct Selection {
  const int32_t* data = nullptr;
  int64_t slots = 0;

  explicit operator bool() const { return data != nullptr; }

  std::span<const int32_t> of(int64_t row) const {
    const int32_t* first = data + row * slots;
    return {first, std::partition_point(first, first + slots, [](int32_t position) { return position >= 0; })};
  }
};

// Runs are in the order of their rows and cover all queries. Samples share no keys.
struct Visibility {
  std::span<const Run> runs;
  Selection selection;
};

}  // namespace gloam::kernels
