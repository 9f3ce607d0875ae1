// A task owns a block of one output and runs through the whole depth, so threads never meet. Within it, a block of the
// right operand is packed to stay in the L2 cache while strips of the left one pass through L1. Packing is also where
// narrow types become float32, which is why no dequantised copy of a weight ever exists.
#include "kernels/cpu/multiply.h"

#include <algorithm>

#include "kernels/cpu/threads.h"
#include "kernels/cpu/tiles.h"

namespace gloam::kernels {
namespace {

// 256 by 256 floats are half of the smallest L2 cache in use.
constexpr int64_t kBlockDepth = 256;
constexpr int64_t kBlockColumns = 256;
constexpr int64_t kColumnMultiple = 64;  // whole panels on every instruction set

// Fewer rows would not repay the packing of the right operand, and more would push the sums out of the cache.
constexpr int64_t kFewestTaskRows = 96;
constexpr int64_t kMostTaskRows = 1536;
constexpr int64_t kTasksPerThread = 4;

// A transposed left operand is staged this many rows at a time, which is whole cache lines of it.
constexpr int64_t kTransposedRows = 48;

struct Task {
  const Product* product;
  Range rows;
  Range columns;
};

// `size` in equal pieces of at most about `most`, each a multiple of `multiple`.
int64_t even_step(int64_t size, int64_t most, int64_t multiple) {
  return size == 0 ? 1 : round_up(ceil_div(size, ceil_div(size, most)), multiple);
}

int64_t depth_of(const Product& product) {
  int64_t depth = 1;  // writing the output is work too
  for (const Term& term : product.terms) depth += term.left.columns;
  return depth;
}

std::vector<Task> plan_tasks(std::span<const Product> products) {
  int64_t work = 0;
  for (const Product& product : products) work += product.out.rows * product.out.columns * depth_of(product);
  const int64_t task_work = work / (thread_count() * kTasksPerThread);

  std::vector<Task> tasks;
  for (const Product& product : products) {
    const Matrix& out = product.out;
    const int64_t column_step = even_step(out.columns, kBlockColumns, kColumnMultiple);
    const int64_t most_rows = std::clamp(task_work / (column_step * depth_of(product)), kFewestTaskRows, kMostTaskRows);
    for (const Range rows : pieces({0, out.rows}, even_step(out.rows, most_rows, kStripRows))) {
      for (const Range columns : pieces({0, out.columns}, column_step)) tasks.push_back({&product, rows, columns});
    }
  }
  return tasks;
}

// sums (+)= left times the packed right operand
void multiply_block(const Matrix& left, const Panels& right, const OutRows& sums, int64_t columns, Write write) {
  thread_local Scratch staging;
  const int64_t depth = left.columns;
  const bool transposed = left.column_stride != 1;
  const int64_t step = transposed ? kTransposedRows : kStripRows;
  const int64_t stride = depth + kPadding;  // not a power of two, which would crowd the rows into few cache sets
  float* staged = staging.reserve(step * stride);
  for (int64_t row = 0; row < left.rows; row += step) {
    const Matrix part = left.row_block({row, std::min(row + step, left.rows)});
    read_rows(transposed ? part.transposed() : part, staged, transposed ? step : stride);
    const InRows rows = transposed ? InRows{staged, 1, step} : InRows{staged, stride};
    multiply_tiles(rows, right, {sums.row(row), sums.stride}, {part.rows, depth, columns}, write);
  }
}

void run(const Task& task) {
  thread_local Scratch packed;
  thread_local Scratch unrounded;
  const Product& product = *task.product;
  const Matrix out = product.out.block(task.rows, task.columns);
  const bool in_place = out.element == Element::kFloat32;
  const OutRows sums = in_place ? OutRows{static_cast<float*>(out.data), out.row_stride}
                                : OutRows{unrounded.reserve(out.rows * out.columns), out.columns};
  if (product.accumulate && !in_place) read_rows(out, sums.data, sums.stride);

  Write write = product.accumulate ? Write::kAdd : Write::kReplace;
  for (const auto& [left, right] : product.terms) {
    for (const Range depth : pieces({0, left.columns}, even_step(left.columns, kBlockDepth, 1))) {
      const Panels panels = pack_panels(right.block(depth, task.columns), packed);
      multiply_block(left.block(task.rows, depth), panels, sums, out.columns, write);
      write = Write::kAdd;
    }
  }
  if (write == Write::kReplace) {  // an empty sum
    for (int64_t row = 0; row < out.rows; ++row) std::fill_n(sums.row(row), out.columns, 0.0F);
  }
  if (!in_place) write_rows(sums.data, sums.stride, out);
}

}  // namespace

void multiply(std::span<const Product> products) {
  const std::vector<Task> tasks = plan_tasks(products);
  parallel_for(std::ssize(tasks), [&](int64_t index) { run(tasks[index]); });
}

}  // namespace gloam::kernels
