#include "kernels/cpu/attention/indexer.h"

#include <array>
#include <bit>
#include <numeric>
#include <vector>

#include "kernels/cpu/threads.h"
#include "kernels/cpu/tiles.h"

namespace gloam::kernels {
namespace {

// The queries of a block share each packed chunk of keys.
constexpr int64_t kFewestBlockQueries = 4;
constexpr int64_t kMostBlockQueries = 32;
constexpr int64_t kChunkKeys = 256;

// Integers in the order of the scores. Unlike floats they stay totally ordered when a score is NaN.
int32_t rank_of(float score) {
  const auto bits = std::bit_cast<int32_t>(score + 0.0F);  // adding 0 turns -0 into +0
  return bits < 0 ? bits ^ 0x7fffffff : bits;
}

// The lowest rank among the `slots` largest, and how many of those have it.
struct Border {
  int32_t rank;
  int64_t ties;
};

// A count by their leading bits leaves only a few of the ranks to be put in order.
Border border_of(std::span<const int32_t> ranks, int64_t slots) {
  constexpr uint32_t kBucketBits = 12;
  const auto bucket_of = [](int32_t rank) { return (static_cast<uint32_t>(rank) ^ 0x80000000U) >> (32 - kBucketBits); };
  std::array<int32_t, 1U << kBucketBits> counts{};
  uint32_t bucket = 0;
  for (const int32_t rank : ranks) {
    ++counts[bucket_of(rank)];
    bucket = std::max(bucket, bucket_of(rank));
  }
  for (; counts[bucket] < slots; --bucket) slots -= counts[bucket];

  thread_local std::vector<int32_t> close;
  close.resize(counts[bucket] + 1);
  int64_t found = 0;
  for (const int32_t rank : ranks) {
    close[found] = rank;
    found += bucket_of(rank) == bucket ? 1 : 0;
  }
  close.pop_back();
  const auto last_in = close.begin() + (slots - 1);
  std::ranges::nth_element(close, last_in, std::greater{});
  return {*last_in, std::count(close.begin(), last_in + 1, *last_in)};
}

// Writes the positions of the `slots` largest scores, ascending.
void select_largest(std::span<const float> scores, int64_t slots, int32_t* positions) {
  thread_local std::vector<int32_t> ranks;
  ranks.resize(scores.size());
  std::ranges::transform(scores, ranks.begin(), rank_of);
  auto [border, ties] = border_of(ranks, slots);
  // Each position is written, and stays only if it counts: a branch on that could not be predicted.
  for (int32_t position = 0, found = 0; found < slots; ++position) {
    positions[found] = position;
    found += ranks[position] > border ? 1 : 0;
    if (ranks[position] == border && ties-- > 0) ++found;
  }
}

// Fills these columns of scores [block, block.reach()]. A query's row is right as far as the query sees.
void score_block(const Indexer& problem, const Run& block, Range columns, float* scores) {
  thread_local Scratch query_rows;
  thread_local Scratch packed_keys;
  thread_local Scratch head_scores;
  const int64_t heads = problem.queries.heads;
  constexpr int64_t kStride = kChunkKeys + kPadding;
  float* dots = head_scores.reserve(heads * kStride);
  for (const Range chunk : pieces(columns, kChunkKeys)) {
    const Panels keys = pack_panels(problem.keys.row_block(chunk.shifted(block.first_key)).transposed(), packed_keys);
    for (int64_t query = 0; query < block.rows.size(); ++query) {
      const Matrix own = problem.queries.token(block.rows.begin + query);
      multiply_tiles(as_float32(own, query_rows), keys, {dots, kStride}, {heads, problem.queries.width, chunk.size()},
                     Write::kReplace);
      const auto* weights = static_cast<const float*>(problem.weights.address(block.rows.begin + query, 0));
      simd().weighted_relu_sum(dots, kStride, weights, heads, scores + query * block.reach() + chunk.begin,
                               chunk.size());
    }
  }
}

bool needs_scores(const Indexer& problem, const Run& block) { return block.reach() > problem.slots; }

void select_block(const Indexer& problem, const Run& block, const float* scores) {
  const int64_t slots = problem.slots;
  for (int64_t query = 0; query < block.rows.size(); ++query) {
    const int64_t seen = block.position + query + 1;
    int32_t* positions = problem.selection + (block.rows.begin + query) * slots;
    if (seen > slots) {
      select_largest({scores + query * block.reach(), static_cast<size_t>(seen)}, slots, positions);
    } else {
      std::iota(positions, positions + seen, 0);
      std::fill(positions + seen, positions + slots, -1);
    }
  }
}

// For fewer blocks than threads, as in decoding: the threads share out the keys too.
void select_by_chunks(const Indexer& problem, const std::vector<Run>& blocks) {
  std::vector<std::vector<float>> scores(blocks.size());
  std::vector<std::pair<size_t, Range>> tasks;
  for (size_t index = 0; index < blocks.size(); ++index) {
    if (!needs_scores(problem, blocks[index])) continue;
    scores[index].resize(blocks[index].rows.size() * blocks[index].reach());
    for (const Range chunk : pieces({0, blocks[index].reach()}, kChunkKeys)) tasks.emplace_back(index, chunk);
  }
  parallel_for(std::ssize(tasks), [&](int64_t task) {
    const auto [index, chunk] = tasks[task];
    score_block(problem, blocks[index], chunk, scores[index].data());
  });
  parallel_for(std::ssize(blocks), [&](int64_t index) { select_block(problem, blocks[index], scores[index].data()); });
}

}  // namespace

void select_keys(const Indexer& problem) {
  const int64_t size =
      std::clamp(problem.queries.tokens / (4 * thread_count()), kFewestBlockQueries, kMostBlockQueries);
  std::vector<Run> blocks = blocks_of(problem.runs, size);
  if (std::ssize(blocks) < thread_count()) return select_by_chunks(problem, blocks);
  std::ranges::sort(blocks, std::greater{}, &Run::reach);  // the last tasks to end are then the shortest
  parallel_for(std::ssize(blocks), [&](int64_t index) {
    thread_local Scratch storage;
    const Run& block = blocks[index];
    float* scores = storage.reserve(block.rows.size() * block.reach());
    if (needs_scores(problem, block)) score_block(problem, block, {0, block.reach()}, scores);
    select_block(problem, block, scores);
  });
}

}  // namespace gloam::kernels
