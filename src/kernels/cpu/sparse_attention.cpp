// Queries select overlapping keys, so their shares of a key's gradient collide. The backward pass therefore takes a
// batch of queries in two phases. First threads own queries, and keep each one's probabilities and score gradients.
// Then they own ranges of keys, and go through the batch in order. That needs neither atomics nor per-thread copies.
#include "kernels/cpu/sparse_attention.h"

#include <numeric>
#include <vector>

#include "kernels/cpu/attention_block.h"
#include "kernels/cpu/threads.h"

namespace gloam::kernels {
namespace {

constexpr int64_t kBatchQueriesPerThread = 4;
constexpr int64_t kFewestBatchQueries = 32;
constexpr int64_t kKeyRangesPerThread = 4;
constexpr int64_t kFewestRangeKeys = 12;

struct Query {
  int64_t row;
  int64_t first_key;
  std::span<const int32_t> positions;
};

// The queries with their keys. Without a selection those are a prefix of `all_positions`.
std::vector<Query> list_queries(const Visibility& visibility, std::vector<int32_t>& all_positions) {
  for (const Run& run : visibility.runs) all_positions.resize(std::max(std::ssize(all_positions), run.reach()));
  std::iota(all_positions.begin(), all_positions.end(), 0);
  std::vector<Query> queries;
  for (const Run& run : visibility.runs) {
    for (int64_t row = run.rows.begin; row < run.rows.end; ++row) {
      const std::span<const int32_t> seen(all_positions.data(), run.position_of(row) + 1);
      queries.push_back({row, run.first_key, visibility.selection ? visibility.selection.of(row) : seen});
    }
  }
  return queries;
}

KeyLayout layout_of(const SparseAttention& problem) {
  return {problem.queries.width + problem.rope_queries.width, 0, problem.queries.width};
}

KeyRows keys_of(const SparseAttention& problem, const Query& query, Range slots) {
  return {static_cast<const float*>(problem.keys.address(query.first_key, 0)),
          query.positions.subspan(slots.begin, slots.size())};
}

// What the first phase leaves for the second.
struct QueryGradients {
  BlockInputs inputs;
  Scratch probabilities;
  Scratch score_gradients;

  ChunkGradients from_slot(int64_t slot) const {
    const int64_t offset = slot * inputs.queries.padded_count();
    return {probabilities.data() + offset, score_gradients.data() + offset};
  }
};

void differentiate_query(const SparseAttention& problem, const SparseGradients& gradients, const Query& query,
                         QueryGradients& kept) {
  thread_local AttentionBackward attention;
  const int64_t row = query.row;
  attention.begin(layout_of(problem), {problem.queries.token(row), problem.rope_queries.token(row)}, problem.scale,
                  problem.out.token(row), gradients.out.token(row), problem.statistics.token(row), kept.inputs);
  const int64_t slots = std::ssize(query.positions);
  const int64_t room = round_up(slots, kChunkKeys) * kept.inputs.queries.padded_count();
  kept.probabilities.reserve(room);
  kept.score_gradients.reserve(room);
  for (const Range chunk : pieces({0, slots}, kChunkKeys)) {
    attention.weigh(keys_of(problem, query, chunk), kept.from_slot(chunk.begin));
    attention.add_to_queries(keys_of(problem, query, chunk), kept.from_slot(chunk.begin));
  }
  attention.finish({gradients.queries.token(row), gradients.rope_queries.token(row)});
}

void add_to_keys(const SparseAttention& problem, const Matrix& key_gradients, Range keys, const Query& query,
                 const QueryGradients& kept) {
  const Range positions = keys.shifted(-query.first_key);
  const auto first = std::ranges::lower_bound(query.positions, positions.begin);
  const auto last = std::ranges::lower_bound(query.positions, positions.end);
  add_key_gradients(layout_of(problem), kept.inputs, kept.from_slot(first - query.positions.begin()),
                    {static_cast<float*>(key_gradients.address(query.first_key, 0)), {first, last}});
}

// The rows of the keys that some query of the batch attends to, and those between.
Range touched_keys(std::span<const Query> batch, int64_t key_count) {
  Range keys{key_count, 0};
  for (const Query& query : batch) {
    if (query.positions.empty()) continue;
    keys.begin = std::min(keys.begin, query.first_key + query.positions.front());
    keys.end = std::max(keys.end, query.first_key + query.positions.back() + 1);
  }
  return keys;
}

}  // namespace

int64_t sparse_key_stride(int64_t key_width) { return padded_stride(key_width); }

void sparse_attention(const SparseAttention& problem) {
  std::vector<int32_t> all_positions;
  const std::vector<Query> queries = list_queries(problem.visibility, all_positions);
  parallel_for(std::ssize(queries), [&](int64_t index) {
    thread_local AttentionForward attention;
    const Query& query = queries[index];
    attention.begin(layout_of(problem), {problem.queries.token(query.row), problem.rope_queries.token(query.row)},
                    problem.scale);
    for (const Range chunk : pieces({0, std::ssize(query.positions)}, kChunkKeys)) {
      attention.attend(keys_of(problem, query, chunk));
    }
    attention.finish(problem.out.token(query.row), problem.statistics.token(query.row));
  });
}

void sparse_attention_backward(const SparseAttention& problem, const SparseGradients& gradients) {
  std::vector<int32_t> all_positions;
  const std::vector<Query> queries = list_queries(problem.visibility, all_positions);
  std::vector<QueryGradients> kept(std::max(kFewestBatchQueries, kBatchQueriesPerThread * thread_count()));
  for (const Range rows : pieces({0, std::ssize(queries)}, std::ssize(kept))) {
    const std::span<const Query> batch = std::span(queries).subspan(rows.begin, rows.size());
    parallel_for(rows.size(),
                 [&](int64_t index) { differentiate_query(problem, gradients, batch[index], kept[index]); });

    const Range touched = touched_keys(batch, problem.keys.rows);
    const std::vector<Range> ranges =
        pieces(touched, std::max(kFewestRangeKeys, ceil_div(touched.size(), kKeyRangesPerThread * thread_count())));
    parallel_for(std::ssize(ranges), [&](int64_t range) {
      for (size_t index = 0; index < batch.size(); ++index) {
        add_to_keys(problem, gradients.keys, ranges[range], batch[index], kept[index]);
      }
    });
  }
}

}  // namespace gloam::kernels
