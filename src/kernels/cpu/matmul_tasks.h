// How matmuls are cut into tasks, and which method each term takes.
#pragma once

#include "kernels/cpu/matmul.h"

namespace gloam::kernels {

inline constexpr int64_t kBlockColumns = 256;

// Up to this many rows, packing a weight would cost more than multiplying by it.
inline constexpr int64_t kFewRows = 32;

enum class Method : uint8_t {
  kTiles,       // the right operand is packed
  kTransposed,  // the same for the transposed matmul, where that packs less or transposes less
  kDots,        // for the few rows of decoding, which would leave most lanes of a tile empty
};

// A whole term decides, and not a task's part of it, whose size depends on the number of threads.
Method method_of(const Term& whole);

// A block of one output.
struct MatmulTask {
  const Matmul* matmul;
  Range rows;
  Range columns;

  Term part_of(const Term& whole) const {
    return {whole.left.row_block(rows), whole.right.column_block(columns), whole.may_round};
  }
};

struct MatmulPlan {
  std::vector<MatmulTask> tasks;
  std::vector<Range> stretches;  // of the tasks, with about the same work for each thread
};

MatmulPlan plan_tasks(std::span<const Matmul> matmuls);

// `size` in equal pieces of at most about `most`, each a multiple of `multiple`.
inline int64_t even_step(int64_t size, int64_t most, int64_t multiple) {
  return size == 0 ? 1 : round_up(ceil_div(size, ceil_div(size, most)), multiple);
}

// The columns that are packed at once.
int64_t block_columns(int64_t columns);

}  // namespace gloam::kernels
