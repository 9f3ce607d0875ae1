#include "kernels/cpu/matmul_tasks.h"

#include <algorithm>

#include "kernels/cpu/simd.h"
#include "kernels/cpu/threads.h"

namespace gloam::kernels {
namespace {

constexpr int64_t kColumnMultiple = 64;  // whole panels on every instruction set
constexpr int64_t kTasksPerThread = 4;

// A weight is packed anew after so many rows of the output. More would push the sums out of the cache.
constexpr int64_t kMostTaskRows = 1536;

// Fewer rows would not repay the packing of the right operand, unless that is narrow.
constexpr int64_t kFewestTaskRows = 96;
constexpr int64_t kFewestNarrowTaskRows = 2 * kStripRows;

// Up to this many rows, packing a weight would cost more than multiplying by it.
constexpr int64_t kFewRows = 32;
constexpr int64_t kMostRowsByDots = 4;

int64_t depth_of(const Matmul& matmul) {
  int64_t depth = 1;  // writing the output is work too
  for (const Term& term : matmul.terms) depth += term.left.columns;
  return depth;
}

// Where tiles run along an axis of the output, it is cut between panels.
struct Granule {
  int64_t rows = kStripRows;
  int64_t columns = 2;
};

Granule granule_of(const Matmul& matmul) {
  Granule granule;
  for (const Term& term : matmul.terms) {
    const Method method = method_of(term);
    if (method == Method::kTiles) granule.columns = kColumnMultiple;
    if (method == Method::kTransposed) granule.rows = kColumnMultiple;
  }
  return granule;
}

}  // namespace

Method method_of(const Term& whole) {
  const auto& [left, right, may_round] = whole;
  if (left.rows <= kFewRows && right.column_stride != 1) {
    return left.rows <= kMostRowsByDots ? Method::kDots : Method::kTransposed;
  }
  // The gradient of LoRA's B, whose large operand need then only be copied.
  const bool is_narrow = left.column_stride != 1 && left.rows > kFewRows && right.columns <= kFewRows;
  return is_narrow ? Method::kTransposed : Method::kTiles;
}

int64_t block_columns(int64_t columns) { return std::min(columns, even_step(columns, kBlockColumns, kColumnMultiple)); }

// Each task packs its part of the right operand, so tasks should be tall. But the last must be short, or threads wait
// for one another. So each takes at most a thread's share of the work that is left.
std::vector<MatmulTask> plan_tasks(std::span<const Matmul> matmuls) {
  int64_t work = 0;
  for (const Matmul& matmul : matmuls) work += matmul.out.rows * matmul.out.columns * depth_of(matmul);
  const int64_t threads = thread_count();
  const int64_t small_work = work / (threads * kTasksPerThread);

  std::vector<MatmulTask> tasks;
  for (const Matmul& matmul : matmuls) {
    const Matrix& out = matmul.out;
    if (out.rows == 0) continue;
    const Granule granule = granule_of(matmul);
    const int64_t depth = depth_of(matmul);
    const int64_t fewest_rows = std::min(out.rows, out.columns <= kFewRows ? kFewestNarrowTaskRows : kFewestTaskRows);
    // Few rows give few tasks, unless panels are cut too.
    const int64_t fewest_columns = out.rows <= kFewRows ? std::min(granule.columns, kPadding) : granule.columns;
    const int64_t most_columns = std::clamp(small_work / (fewest_rows * depth), fewest_columns, kBlockColumns);
    const int64_t multiple = most_columns < granule.columns ? fewest_columns : granule.columns;
    for (const Range columns : pieces({0, out.columns}, even_step(out.columns, most_columns, multiple))) {
      const int64_t row_work = columns.size() * depth;
      for (Range rows; rows.end < out.rows; work -= rows.size() * row_work) {
        const int64_t most_rows = std::clamp(work / (threads * row_work), fewest_rows, kMostTaskRows);
        rows = {rows.end, std::min(out.rows, rows.end + even_step(out.rows - rows.end, most_rows, granule.rows))};
        tasks.push_back({&matmul, rows, columns});
      }
    }
  }
  return tasks;
}

}  // namespace gloam::kernels
