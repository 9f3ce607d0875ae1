// A task owns a block of one output and runs through the whole depth, so threads never meet. Within it, a block of the
// right operand is packed to stay in the L2 cache while strips of the left one pass through L1. Packing is also where
// types are converted, which is why no dequantised copy of a weight ever exists.
#include "kernels/cpu/matmul.h"

#include <algorithm>
#include <array>

#include "kernels/cpu/bfloat16_pairs.h"
#include "kernels/cpu/threads.h"
#include "kernels/cpu/tiles.h"

namespace gloam::kernels {
namespace {

// A packed block is half of the smallest L2 cache in use. One with few columns is deeper, as far as a strip fits L1.
constexpr int64_t kBlockFloats = int64_t{256} * 256;
constexpr int64_t kBlockColumns = 256;
constexpr int64_t kMostBlockDepth = 1024;
constexpr int64_t kColumnMultiple = 64;  // whole panels on every instruction set

// Fewer rows would not repay the packing of the right operand.
constexpr int64_t kFewestTaskRows = 96;
constexpr int64_t kTasksPerThread = 4;

// A transposed left operand is staged this many rows at a time, which is several whole cache lines of it.
constexpr int64_t kTransposedRows = 96;

// Up to this many rows, packing a weight would cost more than multiplying by it.
constexpr int64_t kFewRows = 32;
constexpr int64_t kMostRowsByDots = 4;

struct Task {
  const Matmul* matmul;
  Range rows;
  Range columns;
};

// `size` in equal pieces of at most about `most`, each a multiple of `multiple`.
int64_t even_step(int64_t size, int64_t most, int64_t multiple) {
  return size == 0 ? 1 : round_up(ceil_div(size, ceil_div(size, most)), multiple);
}

int64_t depth_of(const Matmul& matmul) {
  int64_t depth = 1;  // writing the output is work too
  for (const Term& term : matmul.terms) depth += term.left.columns;
  return depth;
}

std::vector<Task> plan_tasks(std::span<const Matmul> matmuls) {
  int64_t work = 0;
  for (const Matmul& matmul : matmuls) work += matmul.out.rows * matmul.out.columns * depth_of(matmul);
  const int64_t task_work = work / (thread_count() * kTasksPerThread);

  std::vector<Task> tasks;
  for (const Matmul& matmul : matmuls) {
    const Matrix& out = matmul.out;
    const int64_t most_columns =
        std::clamp(task_work / (kFewestTaskRows * depth_of(matmul)), kColumnMultiple, kBlockColumns);
    const int64_t column_step = even_step(out.columns, most_columns, kColumnMultiple);
    const int64_t most_rows = std::clamp(task_work / (column_step * depth_of(matmul)), kFewestTaskRows, kMostTaskRows);
    for (const Range rows : pieces({0, out.rows}, even_step(out.rows, most_rows, kStripRows))) {
      for (const Range columns : pieces({0, out.columns}, column_step)) tasks.push_back({&matmul, rows, columns});
    }
  }
  return tasks;
}

// It fixes the order of the sums, and so goes by the columns of a whole matmul, not by those of a task.
int64_t block_depth(int64_t columns) {
  return std::min(kMostBlockDepth,
                  kBlockFloats / std::min(columns, even_step(columns, kBlockColumns, kColumnMultiple)));
}

// sums (+)= left times right
void multiply_term(const Term& term, int64_t most_depth, const OutRows& sums, Write write) {
  thread_local Scratch packed;
  thread_local Scratch staged;
  const auto& [left, right, may_round] = term;
  const bool paired = may_round && multiplies_pairs();
  const int64_t per_word = paired ? 2 : 1;
  const auto pack = paired ? pack_paired_panels : pack_panels;
  const auto stage = paired ? as_pairs : as_float32;
  const int64_t row_step = left.column_stride == 1 ? kStripRows : kTransposedRows;
  for (const Range depth : pieces({0, left.columns}, even_step(left.columns, most_depth * per_word, per_word))) {
    const Panels panels = pack(right.row_block(depth), packed);
    for (int64_t row = 0; row < left.rows; row += row_step) {
      const Matrix part = left.block({row, std::min(row + row_step, left.rows)}, depth);
      multiply_tiles(stage(part, staged), panels, {sums.row(row), sums.stride},
                     {part.rows, ceil_div(depth.size(), per_word), right.columns}, write);
    }
    write = Write::kAdd;
  }
}

// The same by way of the transposed matmul, in which a weight is the left operand and is read where it lies.
void multiply_term_transposed(const Term& term, const OutRows& sums, Write write) {
  thread_local Scratch storage;
  const int64_t rows = term.left.rows;
  const int64_t columns = term.right.columns;
  float* transposed = storage.reserve(columns * rows);
  multiply_term({term.right.transposed(), term.left.transposed(), term.may_round}, block_depth(rows),
                {transposed, rows}, Write::kReplace);
  for (int64_t row = 0; row < rows; ++row) {
    float* sum = sums.row(row);
    for (int64_t column = 0; column < columns; ++column) {
      sum[column] = transposed[column * rows + row] + (write == Write::kAdd ? sum[column] : 0);
    }
  }
}

// The same for the few rows of decoding, which would leave most lanes of a tile empty.
void multiply_term_by_dots(const Term& term, const OutRows& sums, Write write) {
  thread_local Scratch staged_rows;
  thread_local Scratch staged_columns;
  const InRows rows = as_float32(term.left, staged_rows);
  for (const Range part : pieces({0, term.right.columns}, kDotRows)) {
    const InRows columns = as_float32(term.right.column_block(part).transposed(), staged_columns);
    std::array<const float*, kDotRows> starts{};  // a short last part repeats its last column
    for (int64_t i = 0; i < kDotRows; ++i) starts[i] = columns.row(std::min(i, part.size() - 1));
    for (int64_t row = 0; row < term.left.rows; ++row) {
      std::array<float, kDotRows> dots{};
      simd().dots(rows.row(row), starts.data(), term.left.columns, dots.data());
      float* sum = sums.row(row) + part.begin;
      for (int64_t i = 0; i < part.size(); ++i) sum[i] = dots[i] + (write == Write::kAdd ? sum[i] : 0);
    }
  }
}

// The whole term decides on the method, and not a task's part of it, whose size depends on the number of threads.
void multiply_part(const Term& whole, const Task& task, const OutRows& sums, Write write) {
  const Term part{whole.left.row_block(task.rows), whole.right.column_block(task.columns), whole.may_round};
  if (whole.right.column_stride == 1 || whole.left.rows > kFewRows) {
    multiply_term(part, block_depth(whole.right.columns), sums, write);
  } else if (whole.left.rows <= kMostRowsByDots) {
    multiply_term_by_dots(part, sums, write);
  } else {
    multiply_term_transposed(part, sums, write);
  }
}

void run(const Task& task) {
  thread_local Scratch unrounded;
  const Matmul& matmul = *task.matmul;
  const Matrix out = matmul.out.block(task.rows, task.columns);
  const bool in_place = out.element == Element::kFloat32;
  const OutRows sums = in_place ? OutRows{static_cast<float*>(out.data), out.row_stride}
                                : OutRows{unrounded.reserve(out.rows * out.columns), out.columns};
  if (matmul.accumulate && !in_place) read_rows(out, sums.data, sums.stride);

  Write write = matmul.accumulate ? Write::kAdd : Write::kReplace;
  for (const Term& term : matmul.terms) {
    if (term.left.columns == 0) continue;
    multiply_part(term, task, sums, write);
    write = Write::kAdd;
  }
  if (write == Write::kReplace) {  // an empty sum
    for (int64_t row = 0; row < out.rows; ++row) std::fill_n(sums.row(row), out.columns, 0.0F);
  }
  if (!in_place) write_rows(sums.data, sums.stride, out);
}

}  // namespace

void run_matmuls(std::span<const Matmul> matmuls) {
  const std::vector<Task> tasks = plan_tasks(matmuls);
  parallel_for(std::ssize(tasks), [&](int64_t index) { run(tasks[index]); });
}

}  // namespace gloam::kernels
