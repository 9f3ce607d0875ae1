// An exact top-k by radix selection, with one block for each query. Three passes over its scores each count one digit,
// and so narrow down the lowest score that is taken. A fourth writes the positions, in order.
#include "kernels/cuda/indexer/problems.h"
#include "kernels/cuda/kernel.h"
#include "kernels/cuda/values.h"

namespace gloam::kernels::cuda {
namespace {

// Integers in the order of the scores. Unlike floats they stay totally ordered when a score is NaN.
GLOAM_DEVICE uint32_t rank_of(float score) {
  constexpr uint32_t kSign = 0x80000000U;
  const uint32_t bits = to_bits(score + 0.0F);  // adding 0 turns -0 into +0
  return (bits & kSign) != 0 ? ~bits : bits | kSign;
}

struct TopK {
  using Problem = IndexerTopK;

  static constexpr int kThreads = 256;
  static constexpr int kResidentBlocks = 4;
  static constexpr int kWarps = kThreads / kWarp;
  static constexpr int kDigitBits = 11;
  static constexpr int kDigits = 1 << kDigitBits;
  static constexpr int kOwnDigits = kDigits / kThreads;
  static constexpr int kOwnScores = 8;
  static constexpr int kChunk = kThreads * kOwnScores;

  // The leading digits of the lowest rank that is taken, and how many are taken of the scores that begin so.
  struct Threshold {
    uint32_t rank;
    int wanted;
  };

  struct Shared {
    int counts[kDigits];         // from the highest digit down
    int warp_totals[2][kWarps];  // used in turn, so that one barrier serves each sum
    Threshold threshold;
  };

  struct Row {
    const float* scores;
    int size;
  };

  struct Ranks {
    uint32_t values[kOwnScores];
  };

  struct PrefixSum {
    int before;
    int total;
  };

  static bool fits(const Problem& /*problem*/, const Card& /*card*/) { return true; }
  static int64_t blocks(const Problem& problem) { return problem.batch.count * problem.batch.group_size; }

  // Past the row's end they are 0. Those are never taken, since they lose every tie and the row has enough others.
  GLOAM_DEVICE static Ranks load_ranks(Row row, int first) {
    Ranks ranks{};
    if (first >= row.size) return ranks;
    GLOAM_UNROLL
    for (int four = 0; four < kOwnScores; four += 4) {
      const auto scores = load<Vector<float, 4>>(row.scores + first + four);
      GLOAM_UNROLL
      for (int index = 0; index < 4; ++index) {
        ranks.values[four + index] = first + four + index < row.size ? rank_of(scores.values[index]) : 0;
      }
    }
    return ranks;
  }

  GLOAM_DEVICE static PrefixSum sum_over_threads(int value, int (&warp_totals)[kWarps]) {
    int through_own = value;
    GLOAM_UNROLL
    for (int distance = 1; distance < kWarp; distance *= 2) {
      const int earlier = shuffle(through_own, (lane_index() + kWarp - distance) % kWarp);
      if (lane_index() >= distance) through_own += earlier;
    }
    if (lane_index() == kWarp - 1) warp_totals[warp_index()] = through_own;
    sync_block();
    PrefixSum sum{through_own - value, 0};
    GLOAM_UNROLL
    for (int warp = 0; warp < kWarps; ++warp) {
      if (warp < warp_index()) sum.before += warp_totals[warp];
      sum.total += warp_totals[warp];
    }
    return sum;
  }

  // Finds the digit at bit `shift`, where `known` marks the bits above it. It finds the counts at 0, and leaves them
  // so.
  GLOAM_DEVICE static Threshold refine(Threshold threshold, uint32_t known, uint32_t shift, Row row, Shared& shared) {
    for (int first = thread_index() * kOwnScores; first < row.size; first += kChunk) {
      const Ranks ranks = load_ranks(row, first);
      GLOAM_UNROLL
      for (const uint32_t rank : ranks.values) {
        if ((rank & known) == threshold.rank) atomic_add(&shared.counts[kDigits - 1 - ((rank & ~known) >> shift)], 1);
      }
    }
    sync_block();

    const int first_index = thread_index() * kOwnDigits;
    int counts[kOwnDigits];
    int own = 0;
    GLOAM_UNROLL
    for (int index = 0; index < kOwnDigits; ++index) {
      counts[index] = shared.counts[first_index + index];
      shared.counts[first_index + index] = 0;
      own += counts[index];
    }
    int wanted = threshold.wanted - sum_over_threads(own, shared.warp_totals[0]).before;
    GLOAM_UNROLL
    for (int index = 0; index < kOwnDigits; ++index) {
      const auto digit = static_cast<uint32_t>(kDigits - 1 - first_index - index);
      if (wanted > 0 && wanted <= counts[index]) shared.threshold = {threshold.rank | digit << shift, wanted};
      wanted -= counts[index];
    }
    sync_block();
    return shared.threshold;
  }

  GLOAM_DEVICE static Threshold find_threshold(Row row, int slots, Shared& shared) {
    for (int digit = thread_index(); digit < kDigits; digit += kThreads) shared.counts[digit] = 0;
    sync_block();
    Threshold threshold{0, slots};
    uint32_t known = 0;
    GLOAM_UNROLL
    for (int high = 32; high > 0; high -= kDigitBits) {
      const auto shift = static_cast<uint32_t>(high - smaller(high, kDigitBits));
      threshold = refine(threshold, known, shift, row, shared);
      known = ~0U << shift;
    }
    return threshold;
  }

  GLOAM_DEVICE static void write_positions(Row row, Threshold threshold, int32_t* positions, Shared& shared) {
    constexpr int kTie = 1 << 16;  // one sum counts both the scores above the threshold and those at it
    int above = 0;
    int ties = 0;
    for (int chunk = 0; chunk < row.size; chunk += kChunk) {
      const int first = chunk + thread_index() * kOwnScores;
      const Ranks ranks = load_ranks(row, first);
      int own = 0;
      GLOAM_UNROLL
      for (const uint32_t rank : ranks.values) own += rank == threshold.rank ? kTie : int{rank > threshold.rank};
      const PrefixSum sum = sum_over_threads(own, shared.warp_totals[chunk / kChunk % 2]);

      int tie = ties + sum.before / kTie;
      int slot = above + sum.before % kTie + smaller(tie, threshold.wanted);
      GLOAM_UNROLL
      for (int index = 0; index < kOwnScores; ++index) {
        const uint32_t rank = ranks.values[index];
        if (rank > threshold.rank || (rank == threshold.rank && tie < threshold.wanted)) {
          positions[slot++] = first + index;
        }
        tie += int{rank == threshold.rank};
      }
      above += sum.total % kTie;
      ties += sum.total / kTie;
    }
  }

  GLOAM_DEVICE static void run(const Problem& problem, Shared& shared) {
    const ScoredGroups& batch = problem.batch;
    const QueryGroup group = batch.groups[block_index() / batch.group_size];
    const int query = block_index() % batch.group_size;
    if (query >= group.size) return;
    const int seen = group.keys.count - (group.size - 1 - query);
    int32_t* positions = problem.selection + int64_t{group.first_row + query} * batch.slots;
    if (seen <= batch.slots) {
      for (int slot = thread_index(); slot < batch.slots; slot += kThreads) positions[slot] = slot < seen ? slot : -1;
      return;
    }
    const Row row{row_of(batch.scores, block_index()), seen};
    write_positions(row, find_threshold(row, batch.slots, shared), positions, shared);
  }
};

const Registration<TopK> kTopK;

}  // namespace
}  // namespace gloam::kernels::cuda
