// A task owns a block of one output and runs through the whole depth, so threads never meet. Within it, a block of the
// right operand is packed to stay in the L2 cache while strips of the left one pass through L1. Packing is also where
// types are converted, which is why no dequantised copy of a weight ever exists.
#include "kernels/cpu/matmul.h"

#include <algorithm>
#include <array>

#include "kernels/cpu/bfloat16_pairs.h"
#include "kernels/cpu/matmul_tasks.h"
#include "kernels/cpu/matrix_unit.h"
#include "kernels/cpu/threads.h"

namespace gloam::kernels {
namespace {

// A packed block with few columns is deeper, as far as a strip fits L1.
constexpr int64_t kMostBlockDepth = 1024;

// A term this shallow, such as an adapter's, does not repay a pass of its own over the sums.
constexpr int64_t kMostShallowDepth = 64;

// The left operand is staged, and fetched ahead, some strips at a time.
constexpr int64_t kTurnRows = 4 * kStripRows;

// A transposed left operand is staged this many rows at a time, which is several whole cache lines of it.
constexpr int64_t kTransposedRows = 96;

bool is_paired(const Term& term) { return term.may_round && multiplies_pairs(); }

Term transposed(const Term& term) { return {term.right.transposed(), term.left.transposed(), term.may_round}; }

// Some of a term's depth, which is packed at once.
struct Block : Term {
  bool is_narrow;  // the whole term, and not just a task's part of it
  bool reads_in_place;
};

// A few rows, as in an adapter's gradient, would take as long to pack the right operand as to multiply it.
bool reads_in_place(const Term& whole) {
  return whole.left.rows <= kFewRows && whole.right.columns > kPadding && whole.right.column_stride == 1 &&
         whole.right.element == Element::kFloat32 && !is_paired(whole);
}

bool takes_matrix_unit(const Block& block) { return is_paired(block) && matrix_unit().multiply != nullptr; }

Panels pack(const Block& block, Scratch& storage) {
  if (block.reads_in_place && block.right.columns % kPadding == 0) return unpacked(as_float32(block.right, storage));
  const bool paired = is_paired(block);
  const Panels panels = right_operand(block.right, paired, storage);
  const bool has_unit_step = !paired || block.left.column_stride == 1;
  if (!block.is_narrow || !has_unit_step || takes_matrix_unit(block)) return panels;
  return folded_if_narrow(panels, ceil_div(block.right.rows, paired ? 2 : 1), storage);
}

// A packed block is half of the smallest L2 cache in use, and processors with AVX-512 have twice that of the others.
// Few rows do not repay so large a block, since they read it from there only a few times. The rows of one that is not
// packed may all fall into the same few sets of the cache.
int64_t block_floats(const Term& whole) {
  constexpr int64_t kSmallest = int64_t{256} * 256;
  if (reads_in_place(whole)) return kSmallest / 4;
  return simd().panel_width >= 64 && whole.left.rows >= 4 * kTurnRows ? 2 * kSmallest : kSmallest;
}

// Cuts a task's part of a term into blocks. That fixes the order of the sums, and so goes by the whole term.
void add_blocks(const Term& part, const Term& whole, std::vector<Block>& blocks) {
  const int64_t all_columns = whole.right.columns;
  const int64_t per_word = is_paired(part) ? 2 : 1;
  const int64_t most_depth = std::min(kMostBlockDepth, block_floats(whole) / block_columns(all_columns)) * per_word;
  for (const Range depth :
       pieces({0, part.left.columns}, even_step(part.left.columns, most_depth, kPadding * per_word))) {
    const Term term{part.left.column_block(depth), part.right.row_block(depth), part.may_round};
    blocks.push_back({term, all_columns <= kPadding, reads_in_place(whole)});
  }
}

int64_t rows_at_once(const Block& block) {
  if (block.left.column_stride != 1) return kTransposedRows;
  return takes_matrix_unit(block) ? kMatrixUnitRows : kTurnRows;
}

// Where a pass finds the sums so far, if there are any, and where it leaves them.
struct Route {
  const OutRows* from;
  const OutRows* to;
};

void multiply_rows(const Block& block, Range rows, const Panels& right, Route route, Lookahead& ahead) {
  thread_local Scratch staged;
  const InRows left = left_operand(block.left.row_block(rows), right.paired, staged);
  const auto part_of = [&](const OutRows* sums) { return OutRows{sums->row(rows.begin), sums->stride}; };
  const OutRows out = part_of(route.to);
  const Extent extent{rows.size(), ceil_div(block.left.columns, right.paired ? 2 : 1), block.right.columns};
  if (takes_matrix_unit(block)) {
    return multiply_on_matrix_unit(left, right, out, extent, route.from != nullptr ? Write::kAdd : Write::kReplace);
  }
  if (route.from == nullptr) return multiply_tiles(left, right, out, extent, Write::kReplace, &ahead);
  const OutRows addends = part_of(route.from);
  multiply_tiles(left, right, &addends, out, extent, &ahead);
}

// Adds to `ahead` what multiply_rows touches of the left operand and of the sums.
void fetch_rows(const Block& block, Range rows, Route route, Lookahead& ahead) {
  ahead.add(block.left.row_block(rows));
  const int64_t columns = block.right.columns;
  for (const OutRows* sums : {route.to, route.from == route.to ? nullptr : route.from}) {
    if (sums == nullptr || sums->stride == columns) continue;  // the processor follows rows that have no gaps
    ahead.add(float_matrix(sums->row(rows.begin), rows.size(), columns, sums->stride));
  }
}

// One pass over the sums, for a block and perhaps a shallow one. It fetches the `next` block's operands.
void multiply_pass(std::span<const Block> blocks, const Block* next, Route route) {
  thread_local std::array<Scratch, 2> packed;
  thread_local Lookahead ahead;
  std::array<Panels, 2> panels{};
  for (size_t index = 0; index < blocks.size(); ++index) {
    panels.at(index) = pack(blocks[index], packed.at(index));
  }
  const auto rows_from = [](const Block& block, int64_t row) {
    return Range{row, std::min(row + rows_at_once(block), block.left.rows)};
  };
  const Block& first = blocks.front();
  const int64_t turns = ceil_div(first.left.rows, rows_at_once(first));
  Range rows;
  for (int64_t turn = 0; turn < turns; ++turn) {
    rows = rows_from(first, rows.end);
    ahead.clear();
    if (const Range below = rows_from(first, rows.end); !below.empty()) fetch_rows(first, below, route, ahead);
    if (next != nullptr) ahead.add(next->right, turns, turn);
    if (next != nullptr && turn + 1 == turns) ahead.add(next->left.row_block(rows_from(*next, 0)));
    for (size_t index = 0; index < blocks.size(); ++index) {
      multiply_rows(blocks[index], rows, panels.at(index), index == 0 ? route : Route{route.to, route.to}, ahead);
    }
  }
  if (std::ranges::any_of(blocks, takes_matrix_unit)) matrix_unit().release();
}

// sums (+)= the blocks' products. `later` is what this thread is likely to multiply afterwards, or null.
//
// Between passes, the sums of some columns of a wider matrix lie in this thread's own memory. In place, each pass's
// prefetching would take lines from the core that sums the columns beside them. A matrix unit only adds in place.
void multiply_blocks(std::span<const Block> blocks, const Block* later, const OutRows& sums, Write write) {
  thread_local Scratch storage;
  const int64_t columns = blocks.front().right.columns;
  const bool stays = sums.stride == columns || std::ranges::any_of(blocks, takes_matrix_unit);
  const OutRows partial = stays ? sums : OutRows{storage.reserve(blocks.front().left.rows * columns), columns};
  for (const OutRows* from = write == Write::kAdd ? &sums : nullptr; !blocks.empty(); from = &partial) {
    const size_t count = blocks.size() > 1 && blocks[1].left.columns <= kMostShallowDepth ? 2 : 1;
    const bool is_last = count == blocks.size();
    multiply_pass(blocks.first(count), is_last ? later : &blocks[count], {from, is_last ? &sums : &partial});
    blocks = blocks.subspan(count);
  }
}

void multiply_transposed(const Term& whole, const Term& part, const OutRows& sums, Write write) {
  thread_local Scratch storage;
  const int64_t columns = part.right.columns;
  for (const Range rows : pieces({0, part.left.rows}, block_columns(part.left.rows))) {
    float* turned = storage.reserve(columns * rows.size());
    std::vector<Block> blocks;
    add_blocks(transposed({part.left.row_block(rows), part.right, part.may_round}), transposed(whole), blocks);
    multiply_blocks(blocks, nullptr, {turned, rows.size()}, Write::kReplace);
    for (int64_t row = 0; row < rows.size(); ++row) {
      float* sum = sums.row(rows.begin + row);
      for (int64_t column = 0; column < columns; ++column) {
        sum[column] = turned[column * rows.size() + row] + (write == Write::kAdd ? sum[column] : 0);
      }
    }
  }
}

void multiply_by_dots(const Term& term, const OutRows& sums, Write write) {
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

// The blocks of all the terms that take tiles.
std::vector<Block> blocks_of(const MatmulTask& task) {
  std::vector<Block> blocks;
  for (const Term& term : task.matmul->terms) {
    if (method_of(term) == Method::kTiles) add_blocks(task.part_of(term), term, blocks);
  }
  return blocks;
}

// sums (+)= all the terms
void add_terms(const MatmulTask& task, const MatmulTask* later, const OutRows& sums, Write write) {
  if (const std::vector<Block> blocks = blocks_of(task); !blocks.empty()) {
    const std::vector<Block> later_blocks = later != nullptr ? blocks_of(*later) : std::vector<Block>();
    multiply_blocks(blocks, later_blocks.empty() ? nullptr : later_blocks.data(), sums, write);
    write = Write::kAdd;
  }
  for (const Term& term : task.matmul->terms) {
    const Method method = method_of(term);
    if (term.left.columns == 0 || method == Method::kTiles) continue;
    method == Method::kDots ? multiply_by_dots(task.part_of(term), sums, write)
                            : multiply_transposed(term, task.part_of(term), sums, write);
    write = Write::kAdd;
  }
  if (write == Write::kAdd) return;
  for (int64_t row = 0; row < task.rows.size(); ++row) std::fill_n(sums.row(row), task.columns.size(), 0.0F);
}

void run(const MatmulTask& task, const MatmulTask* later) {
  thread_local Scratch unrounded;
  const Matmul& matmul = *task.matmul;
  const Matrix out = matmul.out.block(task.rows, task.columns);
  const bool in_place = out.element == Element::kFloat32;
  const OutRows sums = in_place ? OutRows{static_cast<float*>(out.data), out.row_stride}
                                : OutRows{unrounded.reserve(out.rows * out.columns), out.columns};
  if (matmul.accumulate && !in_place) read_rows(out, sums.data, sums.stride);
  add_terms(task, later, sums, matmul.accumulate ? Write::kAdd : Write::kReplace);
  for (int64_t row = 0; matmul.scale != 1 && row < out.rows; ++row) {
    simd().scale_rows({sums.row(row), 0, sums.row(row), 0, 1, out.columns}, &matmul.scale);
  }
  if (!in_place) write_rows(sums.data, sums.stride, out);
}

}  // namespace

void run_matmuls(std::span<const Matmul> matmuls) {
  const MatmulPlan plan = plan_tasks(matmuls);
  parallel_stretches(plan.stretches, [&](int64_t index) {
    run(plan.tasks[index], index + 1 < std::ssize(plan.tasks) ? &plan.tasks[index + 1] : nullptr);
  });
}

}  // namespace gloam::kernels
