// A block takes one query. With m a pool's attention, M their sum and s the student's scores, the loss is
// sum(m (log m - s)) / M - log M + logsumexp(s), and its gradient by s is softmax(s) - m / M.
#include <cfloat>

#include "kernels/cuda/indexer/loss.h"
#include "kernels/cuda/kernel.h"
#include "kernels/cuda/values.h"

namespace gloam::kernels::cuda {
namespace {

// The sum of exp(value - peak) over some values.
struct LogSum {
  float peak;
  float sum;

  GLOAM_DEVICE static LogSum of_nothing() { return {-FLT_MAX, 0}; }
  GLOAM_DEVICE void add(const LogSum& other) {
    const float higher = fmaxf(peak, other.peak);
    sum = sum * expf(peak - higher) + other.sum * expf(other.peak - higher);
    peak = higher;
  }
  GLOAM_DEVICE LogSum over_lanes() const {
    const float highest = max_over_lanes(peak);
    return {highest, sum_over_lanes(sum * expf(peak - highest))};
  }
  GLOAM_DEVICE float value() const { return peak + logf(sum); }
};

struct Totals {
  float mass;
  float cross;  // sum(m (log m - s))
  LogSum scores;
};

// A selection lists whole pools, and then the tokens of the query's own unfinished one.
struct Query {
  const IndexerLoss& problem;
  int row;
  int tokens;
  int pools;

  GLOAM_DEVICE explicit Query(const IndexerLoss& given) : problem(given), row(block_index()) {
    const int seen = problem.first_position + row + 1;
    const int most_pools = problem.selection.data != nullptr ? problem.slots / problem.pool_size : seen;
    pools = smaller(seen / problem.pool_size, most_pools);
    tokens = pools * problem.pool_size + seen % problem.pool_size;
  }

  GLOAM_DEVICE int column_of(int slot) const {
    return problem.selection.data == nullptr || problem.gathered ? slot : row_of(problem.selection, row)[slot];
  }
  GLOAM_DEVICE int column_of_pool(int pool) const { return column_of(pool * problem.pool_size) / problem.pool_size; }
  GLOAM_DEVICE float logit(int head, int column) const {
    return problem.scale * row_of(problem.logits, row, head)[column];
  }
  GLOAM_DEVICE float& mass(int pool) const { return row_of(problem.scratch, row, 0)[pool]; }
  GLOAM_DEVICE float& score(int pool) const { return row_of(problem.scratch, row, 1)[pool]; }
};

struct Loss {
  using Problem = IndexerLoss;
  static constexpr int kWarps = 8;
  static constexpr int kThreads = kWarps * kWarp;

  struct Shared {
    float log_sums[Problem::kMostHeads];
    Totals of_warps[kWarps];
  };

  static bool fits(const Problem& problem, const Card& /*card*/) {
    return problem.teacher_heads <= Problem::kMostHeads;
  }
  static int64_t blocks(const Problem& problem) { return problem.queries; }

  GLOAM_DEVICE static void normalise_heads(const Query& query, Shared& shared) {
    for (int head = warp_index(); head < query.problem.teacher_heads; head += kWarps) {
      LogSum own = LogSum::of_nothing();
      for (int slot = lane_index(); slot < query.tokens; slot += kWarp) {
        own.add({query.logit(head, query.column_of(slot)), 1});
      }
      const float log_sum = own.over_lanes().value();
      if (lane_index() == 0) shared.log_sums[head] = log_sum;
    }
  }

  GLOAM_DEVICE static void weigh_pools(const Query& query, Shared& shared) {
    const Problem& problem = query.problem;
    Totals own{0, 0, LogSum::of_nothing()};
    for (int pool = thread_index(); pool < query.pools; pool += kThreads) {
      float mass = 0;
      for (int slot = pool * problem.pool_size; slot < (pool + 1) * problem.pool_size; ++slot) {
        const int column = query.column_of(slot);
        for (int head = 0; head < problem.teacher_heads; ++head) {
          mass += expf(query.logit(head, column) - shared.log_sums[head]);
        }
      }
      float score = 0;
      const int column = query.column_of_pool(pool);
      for (int head = 0; head < problem.student_heads; ++head) {
        const float dot = row_of(problem.dots, query.row, head)[column];
        score += row_of(problem.weights, query.row)[head] * (dot < 0 ? 0 : dot);
      }
      query.mass(pool) = mass;
      query.score(pool) = score;
      own.mass += mass;
      own.cross += mass * (logf(fmaxf(mass, FLT_MIN)) - score);
      own.scores.add({score, 1});
    }
    const Totals of_warp{sum_over_lanes(own.mass), sum_over_lanes(own.cross), own.scores.over_lanes()};
    if (lane_index() == 0) shared.of_warps[warp_index()] = of_warp;
  }

  // A query whose attention reaches no whole pool has no loss.
  GLOAM_DEVICE static void differentiate(const Query& query, const Totals& all) {
    const Problem& problem = query.problem;
    const bool idle = all.mass < FLT_MIN;
    const float log_sum = all.scores.value();
    if (thread_index() == 0) problem.losses[query.row] = idle ? 0 : all.cross / all.mass - logf(all.mass) + log_sum;
    for (int head = warp_index(); head < problem.student_heads; head += kWarps) {
      const float weight = row_of(problem.weights, query.row)[head];
      float to_weight = 0;
      for (int pool = lane_index(); pool < query.pools && !idle; pool += kWarp) {
        const int column = query.column_of_pool(pool);
        const float dot = row_of(problem.dots, query.row, head)[column];
        const float to_vote = dot > 0 ? expf(query.score(pool) - log_sum) - query.mass(pool) / all.mass : 0;
        row_of(problem.dot_gradients, query.row, head)[column] = narrow(to_vote * weight);
        to_weight += to_vote * dot;
      }
      to_weight = sum_over_lanes(to_weight);
      if (lane_index() == 0) row_of(problem.weight_gradients, query.row)[head] = to_weight;
    }
  }

  GLOAM_DEVICE static void run(const Problem& problem, Shared& shared) {
    const Query query(problem);
    normalise_heads(query, shared);
    sync_block();
    weigh_pools(query, shared);
    sync_block();
    Totals all{0, 0, LogSum::of_nothing()};
    for (const Totals& part : shared.of_warps) {
      all.mass += part.mass;
      all.cross += part.cross;
      all.scores.add(part.scores);
    }
    differentiate(query, all);
  }
};

const Registration<Loss> kLoss;

}  // namespace
}  // namespace gloam::kernels::cuda
