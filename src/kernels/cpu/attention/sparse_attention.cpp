// Queries select overlapping keys, so their shares of a key's gradient collide. The backward pass therefore takes a
// batch of queries in two phases. First threads own queries, and keep each one's probabilities and score gradients.
// Then they own ranges of keys, and go through the batch in order. That needs neither atomics nor per-thread copies.
#include "kernels/cpu/attention/sparse_attention.h"

#include <numeric>
#include <vector>

#include "kernels/cpu/threads.h"

namespace gloam::kernels {
namespace {

constexpr int64_t kBatchQueriesPerThread = 4;
constexpr int64_t kFewestBatchQueries = 16;
constexpr int64_t kKeyRangesPerThread = 2;
constexpr int64_t kFewestRangeKeys = 12;

// A table of up to 8 MiB stays in the L3 cache, from where keys come soon enough. To fetch them ahead then costs 7%.
constexpr int64_t kMostCachedWords = int64_t{2} << 20U;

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
  return sparse_key_layout(problem.queries.width, problem.rope_queries.width,
                           problem.keys.element == Element::kBFloat16);
}

KeyRows keys_of(const SparseAttention& problem, const Query& query) {
  return {static_cast<const float*>(problem.keys.address(query.first_key, 0)), query.positions};
}

// The query that this thread is likely to take after the one at `index`.
const Query* later_than(int64_t index, std::span<const Query> queries) {
  return index + 1 < std::ssize(queries) ? &queries[index + 1] : nullptr;
}

// Calls visit(chunk, slot) for each chunk of a query's keys. Meanwhile the next chunk is fetched, and bit by bit the
// `later` query's rows of the `inputs`.
template <typename Visit>
void for_chunks(const SparseAttention& problem, const Query& query, const Query* later,
                std::initializer_list<const Heads*> inputs, Lookahead& ahead, const Visit& visit) {
  const KeyLayout layout = layout_of(problem);
  const int64_t padded = round_up(problem.queries.heads, kPadding);
  const auto chunk_of = [&](const Query& owner, int64_t slot) {
    const int64_t first_score = (owner.row * problem.visibility.selection.slots + slot) * padded;
    return KeyChunk{keys_of(problem, owner).chunk(slot), nullptr,
                    problem.scores != nullptr ? problem.scores + first_score : nullptr};
  };
  const bool keys_are_far = !query.positions.empty() && query.positions.back() * layout.stride() > kMostCachedWords;
  const auto fetch = [&](const KeyChunk& chunk) {
    if (chunk.scores != nullptr) ahead.add(chunk.scores, std::ssize(chunk.keys.rows) * padded * int64_t{sizeof(float)});
    if (keys_are_far) chunk.keys.add_to(ahead, layout.stride(), layout.words(layout.width()));
  };
  const int64_t chunks = ceil_div(std::ssize(query.positions), kChunkKeys);
  for (int64_t index = 0; index < chunks; ++index) {
    ahead.clear();
    if (index + 1 < chunks) fetch(chunk_of(query, (index + 1) * kChunkKeys));
    if (later != nullptr) {
      if (index + 1 == chunks) fetch(chunk_of(*later, 0));
      for (const Heads* input : inputs) ahead.add(input->token(later->row), chunks, index);
    }
    visit(chunk_of(query, index * kChunkKeys), index * kChunkKeys);
  }
}

void differentiate_query(const SparseAttention& problem, const SparseGradients& gradients, const Query& query,
                         const Query* later, KeyFactors& factors) {
  thread_local AttentionBackward attention;
  const int64_t row = query.row;
  attention.begin(layout_of(problem), {problem.queries.token(row), problem.rope_queries.token(row)}, problem.scale,
                  {problem.out.token(row), gradients.out.token(row), problem.statistics.token(row)}, factors,
                  round_up(std::ssize(query.positions), kChunkKeys));
  for_chunks(problem, query, later, {&problem.queries, &problem.out, &gradients.out}, attention.ahead(),
             [&](const KeyChunk& chunk, int64_t slot) {
               attention.weigh(chunk, slot);
               attention.add_to_queries(chunk.keys);
             });
  attention.finish({gradients.queries.token(row), gradients.rope_queries.token(row)});
}

// Adds what a batch gives to a range of the keys.
void add_to_keys(const Matrix& key_gradients, int64_t width, Range keys, std::span<const Query> batch,
                 std::span<const KeyFactors> factors) {
  struct Share {
    const KeyFactors* factors;
    KeyGradientRows keys;
    int64_t slot;
  };
  thread_local std::vector<Share> shares;
  thread_local Lookahead ahead;
  shares.clear();
  for (size_t index = 0; index < batch.size(); ++index) {
    const Query& query = batch[index];
    const KeyGradientRows all{static_cast<float*>(key_gradients.address(query.first_key, 0)), query.positions};
    const auto slot_of = [&](int64_t key) {
      return std::ranges::lower_bound(query.positions, key - query.first_key) - query.positions.begin();
    };
    const Range slots{slot_of(keys.begin), slot_of(keys.end)};
    for (const Range part : pieces(slots, kChunkKeys)) shares.push_back({&factors[index], all.part(part), part.begin});
  }
  const bool keys_are_far = keys.end * key_gradients.row_stride > kMostCachedWords;
  for (size_t index = 0; index < shares.size(); ++index) {
    const Share& share = shares[index];
    ahead.clear();
    if (index + 1 < shares.size()) {
      const Share& next = shares[index + 1];
      if (next.factors != share.factors) next.factors->add_vectors_to(ahead);
      if (keys_are_far) next.keys.add_to(ahead, key_gradients.row_stride, width);
    }
    share.factors->add_to(share.keys, share.slot, &ahead);
  }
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

void sparse_attention(const SparseAttention& problem) {
  std::vector<int32_t> all_positions;
  const std::vector<Query> queries = list_queries(problem.visibility, all_positions);
  parallel_shares(std::ssize(queries), [&](int64_t index) {
    thread_local AttentionForward attention;
    const Query& query = queries[index];
    attention.begin(layout_of(problem), {problem.queries.token(query.row), problem.rope_queries.token(query.row)},
                    problem.scale);
    for_chunks(problem, query, later_than(index, queries), {&problem.queries, &problem.out}, attention.ahead(),
               [&](const KeyChunk& chunk, int64_t /*slot*/) { attention.attend(chunk); });
    attention.finish(problem.out.token(query.row), problem.statistics.token(query.row));
  });
}

void sparse_attention_backward(const SparseAttention& problem, const SparseGradients& gradients) {
  std::vector<int32_t> all_positions;
  const std::vector<Query> queries = list_queries(problem.visibility, all_positions);
  std::vector<KeyFactors> factors(std::max(kFewestBatchQueries, kBatchQueriesPerThread * thread_count()));
  for (const Range rows : pieces({0, std::ssize(queries)}, std::ssize(factors))) {
    const std::span<const Query> batch = std::span(queries).subspan(rows.begin, rows.size());
    parallel_shares(rows.size(), [&](int64_t index) {
      differentiate_query(problem, gradients, batch[index], later_than(index, batch), factors[index]);
    });

    const Range touched = touched_keys(batch, problem.keys.rows);
    const std::vector<Range> ranges =
        pieces(touched, std::max(kFewestRangeKeys, ceil_div(touched.size(), kKeyRangesPerThread * thread_count())));
    parallel_shares(std::ssize(ranges), [&](int64_t range) {
      add_to_keys(gradients.keys, layout_of(problem).width(), ranges[range], batch, factors);
    });
  }
}

}  // namespace gloam::kernels
