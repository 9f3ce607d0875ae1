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

// The last task of a thread's stretch has up to so many.
constexpr int64_t kLastTaskRows = 256;

// Fewer rows would not repay the packing of the right operand, unless that is narrow.
constexpr int64_t kFewestTaskRows = 96;
constexpr int64_t kFewestNarrowTaskRows = 2 * kStripRows;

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

int64_t work_of(const Matmul& matmul) { return matmul.out.rows * matmul.out.columns * depth_of(matmul); }

int64_t fewest_rows_of(const Matrix& out) {
  return std::min(out.rows, out.columns <= kFewRows ? kFewestNarrowTaskRows : kFewestTaskRows);
}

// The blocks of the outputs, in the order of their memory. Their shortest parts take at most `small_work`, if they can.
std::vector<MatmulTask> largest_tasks(std::span<const Matmul> matmuls, int64_t small_work) {
  std::vector<MatmulTask> tasks;
  for (const Matmul& matmul : matmuls) {
    const Matrix& out = matmul.out;
    if (out.rows == 0) continue;
    const Granule granule = granule_of(matmul);
    // Few rows give few tasks, unless panels are cut too.
    const int64_t fewest_columns = out.rows <= kFewRows ? std::min(granule.columns, kPadding) : granule.columns;
    const int64_t most_columns =
        std::clamp(small_work / (fewest_rows_of(out) * depth_of(matmul)), fewest_columns, kBlockColumns);
    const int64_t multiple = most_columns < granule.columns ? fewest_columns : granule.columns;
    for (const Range rows : pieces({0, out.rows}, even_step(out.rows, kMostTaskRows, granule.rows))) {
      for (const Range columns : pieces({0, out.columns}, even_step(out.columns, most_columns, multiple))) {
        tasks.push_back({&matmul, rows, columns});
      }
    }
  }
  return tasks;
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

// Each task packs its part of the right operand, so tasks should be tall. But the last of a stretch must be short, or
// threads could not help one another. So each before it leaves a third of what remains of the stretch.
MatmulPlan plan_tasks(std::span<const Matmul> matmuls) {
  int64_t work = 0;
  for (const Matmul& matmul : matmuls) work += work_of(matmul);
  const int64_t threads = thread_count();

  MatmulPlan plan;
  int64_t done = 0;
  int64_t stretch_end = 0;
  for (const auto& [matmul, all_rows, columns] : largest_tasks(matmuls, work / (threads * kTasksPerThread))) {
    const int64_t row_work = columns.size() * depth_of(*matmul);
    const int64_t multiple = granule_of(*matmul).rows;
    for (Range rows{0, all_rows.begin}; rows.end < all_rows.end; done += rows.size() * row_work) {
      if (done >= stretch_end) {
        stretch_end = done + ceil_div(work - done, threads - std::ssize(plan.stretches));
        plan.stretches.push_back({std::ssize(plan.tasks), std::ssize(plan.tasks)});
      }
      const int64_t rows_left = ceil_div(stretch_end - done, row_work);
      const int64_t most_rows =
          std::max({2 * rows_left / 3, std::min(rows_left, kLastTaskRows), fewest_rows_of(matmul->out)});
      rows = {rows.end, std::min(all_rows.end, rows.end + even_step(all_rows.end - rows.end, most_rows, multiple))};
      plan.tasks.push_back({matmul, rows, columns});
      ++plan.stretches.back().end;
    }
  }
  return plan;
}

}  // namespace gloam::kernels
