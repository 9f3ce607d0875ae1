#include "kernels/cpu/indexer.h"

#include <bit>
#include <numeric>
#include <vector>

#include "kernels/cpu/threads.h"
#include "kernels/cpu/tiles.h"

namespace gloam::kernels {
namespace {

// The queries of a block share each packed chunk of keys.
constexpr int64_t kFewestBlockQueries = 4;
constexpr int64_t kMostBlockQueries = 24;
constexpr int64_t kChunkKeys = 256;

// Integers in the order of the scores. Unlike floats they stay totally ordered when a score is NaN.
int32_t rank_of(float score) {
  const auto bits = std::bit_cast<int32_t>(score + 0.0F);  // adding 0 turns -0 into +0
  return bits < 0 ? bits ^ 0x7fffffff : bits;
}

// Writes the positions of the `slots` largest scores, ascending.
void select_largest(std::span<const float> scores, int64_t slots, int32_t* positions) {
  thread_local std::vector<int32_t> ranks;
  ranks.resize(scores.size());
  std::ranges::transform(scores, ranks.begin(), rank_of);
  const auto last_in = ranks.begin() + (slots - 1);
  std::ranges::nth_element(ranks, last_in, std::greater{});
  const int32_t threshold = *last_in;
  int64_t ties = std::count(ranks.begin(), last_in + 1, threshold);
  for (int32_t position = 0; position < std::ssize(scores); ++position) {
    const int32_t rank = rank_of(scores[position]);
    if (rank > threshold || (rank == threshold && ties-- > 0)) *positions++ = position;
  }
}

// scores [block, block.reach()], of which each query's row is right as far as the query sees
void score_block(const Indexer& problem, const Run& block, float* scores) {
  thread_local Scratch query_rows;
  thread_local Scratch packed_keys;
  thread_local Scratch head_scores;
  const int64_t heads = problem.queries.heads;
  const int64_t width = problem.queries.width;
  float* queries = query_rows.reserve(block.rows.size() * heads * width);
  for (int64_t query = 0; query < block.rows.size(); ++query) {
    read_rows(problem.queries.token(block.rows.begin + query), queries + query * heads * width, width);
  }
  constexpr int64_t kStride = kChunkKeys + kPadding;
  float* dots = head_scores.reserve(heads * kStride);
  for (const Range chunk : pieces({0, block.reach()}, kChunkKeys)) {
    const Panels keys = pack_panels(problem.keys.row_block(chunk.shifted(block.first_key)).transposed(), packed_keys);
    for (int64_t query = 0; query < block.rows.size(); ++query) {
      multiply_tiles({queries + query * heads * width, width}, keys, {dots, kStride}, {heads, width, chunk.size()},
                     Write::kReplace);
      const auto* weights = static_cast<const float*>(problem.weights.address(block.rows.begin + query, 0));
      simd().weighted_relu_sum(dots, kStride, weights, heads, scores + query * block.reach() + chunk.begin,
                               chunk.size());
    }
  }
}

void select_block(const Indexer& problem, const Run& block) {
  thread_local Scratch block_scores;
  const int64_t slots = problem.slots;
  if (block.reach() > slots) score_block(problem, block, block_scores.reserve(block.rows.size() * block.reach()));
  for (int64_t query = 0; query < block.rows.size(); ++query) {
    const int64_t seen = block.position + query + 1;
    int32_t* positions = problem.selection + (block.rows.begin + query) * slots;
    if (seen > slots) {
      select_largest({block_scores.data() + query * block.reach(), static_cast<size_t>(seen)}, slots, positions);
    } else {
      std::iota(positions, positions + seen, 0);
      std::fill(positions + seen, positions + slots, -1);
    }
  }
}

}  // namespace

void select_keys(const Indexer& problem) {
  const int64_t size =
      std::clamp(problem.queries.tokens / (4 * thread_count()), kFewestBlockQueries, kMostBlockQueries);
  std::vector<Run> blocks = blocks_of(problem.runs, size);
  std::ranges::sort(blocks, std::greater{}, &Run::reach);  // the last tasks to end are then the shortest
  parallel_for(std::ssize(blocks), [&](int64_t index) { select_block(problem, blocks[index]); });
}

}  // namespace gloam::kernels
