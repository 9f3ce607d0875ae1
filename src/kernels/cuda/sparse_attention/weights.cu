// One warpgroup holds the query in its registers, and finds the probabilities again. The other holds the output's
// gradient, and turns them into the scores' gradients.
#include "kernels/cuda/kernel.h"
#include "kernels/cuda/sparse_attention/chosen_keys.h"

namespace gloam::kernels::cuda {
namespace {

template <bool kHopper, bool kWithRope>
struct Weights {
  using Problem = SparseWeights;
  static constexpr int kThreads = 2 * kWarpgroup;
  static constexpr int kKeys = kHopper ? 64 : 32;
  static constexpr int kStages = kHopper ? 3 : 4;
  static constexpr int kUsedTiles = kWithRope ? kKeyTiles : kLatentTiles;
  static constexpr int kRowsAtOnce = kThreads / kTilePieces;
  static constexpr int kLatentSteps = kLatentTiles * kTileSteps;
  enum Barrier : uint8_t { kStageReady = 1, kProbabilitiesReady };

  // For 8 keys: a thread's two of its upper head, and of its lower one.
  using Pairs = Vector<Pair, 2>;

  struct Shared {
    Tile<kKeys> keys[kStages][kKeyTiles];
    Pairs probabilities[kKeys / 8][kWarpgroup];
  };

  static bool fits(const Problem& problem, const Card& card) {
    return kHopper == (card.capability == 90) && has_widths(problem.keys, kWithRope) &&
           problem.queries.heads <= kMostHeads;
  }
  static int64_t blocks(const Problem& problem) { return problem.queries.count; }

  GLOAM_DEVICE static void run(const Problem& problem, Shared& shared) {
    if constexpr (compiles_here(kHopper)) {
      Gatherer gatherer(problem, shared);
      if (warpgroup_index() == 0) {
        find_probabilities(problem, shared, gatherer);
      } else {
        find_score_gradients(problem, shared, gatherer);
      }
    }
  }

  // Keeps kStages - 1 stages under way, and the positions of one more.
  class Gatherer {
   public:
    GLOAM_DEVICE Gatherer(const Problem& problem, Shared& shared)
        : chosen_(problem.keys, block_index()), shared_(shared) {
      look_up();
      GLOAM_UNROLL
      for (int stage = 0; stage < kStages - 1; ++stage) start_next();
    }

    GLOAM_DEVICE const ChosenKeys& chosen() const { return chosen_; }

    // Afterwards the oldest stage is whole, and the one before it is free.
    GLOAM_DEVICE static void wait() {
      wait_for_copies<kStages - 2>();
      publish_tiles();
      sync_barrier(kStageReady, kThreads);
    }

    GLOAM_DEVICE void start_next() {
      if (round_ * kKeys < chosen_.count()) {
        GLOAM_UNROLL
        for (int index = 0; index < kKeys / kRowsAtOnce; ++index) {
          chosen_.copy<kUsedTiles>(positions_[index], shared_.keys[round_ % kStages], 0, row(index));
        }
      }
      commit_copies();
      ++round_;
      look_up();
    }

   private:
    GLOAM_DEVICE static int row(int index) { return index * kRowsAtOnce + thread_index() / kTilePieces; }

    GLOAM_DEVICE void look_up() {
      GLOAM_UNROLL
      for (int index = 0; index < kKeys / kRowsAtOnce; ++index) {
        positions_[index] = chosen_.position(round_ * kKeys + row(index));
      }
    }

    ChosenKeys chosen_;
    Shared& shared_;
    int round_ = 0;
    int positions_[kKeys / kRowsAtOnce]{};
  };

  // Heads are dealt to the matmul's rows so that, transposed, each lane has four neighbouring heads of one key.
  GLOAM_DEVICE static int head_of(int half) {
    const int row = lane_index() / 4;
    return first_row_of_warp() + row / 2 * 4 + row % 2 + 2 * half;
  }

  template <int kSteps>
  GLOAM_DEVICE static void load_heads(Fragment* to, const HeadsOf<const BFloat16>& rows, int heads) {
    load_fragments<kSteps>(to, head_or_last(rows, head_of(0), heads), head_or_last(rows, head_of(1), heads));
  }

  template <int kSteps>
  GLOAM_DEVICE static void multiply(Sums<kKeys>& sums, const Fragment (&left)[kSteps], const Tile<kKeys>* keys) {
    begin_matmuls(sums);
    GLOAM_UNROLL
    for (int index = 0; index < kSteps; ++index) multiply_by_rows(sums, left[index], keys, index);
    finish_matmuls(sums);
  }

  // Where a thread's results of one round go. The positions are asked for before the matmul, and used after it.
  class Destinations {
   public:
    GLOAM_DEVICE Destinations(const ChosenKeys& chosen, int round)
        : chosen_(chosen), first_slot_(round * kKeys + lane_index() / 4) {
      GLOAM_UNROLL
      for (int group = 0; group < kKeys / 8; ++group) positions_[group] = chosen.position(first_slot_ + 8 * group);
    }

    GLOAM_DEVICE void write(const KeyWeights& weights, int group, int first_column_of_kind, const Pairs& pairs) const {
      const Pairs four_heads{{transpose_matrix(pairs.values[0]), transpose_matrix(pairs.values[1])}};
      if (positions_[group] < 0) return;
      const int row = weights.by_key ? chosen_.key(positions_[group]) - weights.first_key : first_slot_ + 8 * group;
      store(row_of(weights.rows, block_index(), row) + first_column_of_kind + first_row_of_warp() + 2 * first_column(),
            four_heads);
    }

    GLOAM_DEVICE void note_slots(const Problem& problem) const {
      if (problem.weights.by_key || warp_index() != 0 || first_column() != 0) return;
      GLOAM_UNROLL
      for (int group = 0; group < kKeys / 8; ++group) {
        if (positions_[group] < 0) continue;
        row_of(problem.slot_of, chosen_.key(positions_[group]) - problem.weights.first_key)[block_index()] =
            static_cast<int16_t>(first_slot_ + 8 * group);
      }
    }

   private:
    const ChosenKeys& chosen_;
    int first_slot_;
    int positions_[kKeys / 8]{};
  };

  GLOAM_DEVICE static void find_probabilities(const Problem& problem, Shared& shared, Gatherer& gatherer) {
    const SparseQueries& queries = problem.queries;
    Fragment query[kUsedTiles * kTileSteps];
    load_heads<kLatentSteps>(query, queries.latents, queries.heads);
    if constexpr (kWithRope) load_heads<kTileSteps>(query + kLatentSteps, queries.rope_parts, queries.heads);
    float offsets[2];
    GLOAM_UNROLL
    for (int half = 0; half < 2; ++half) {
      const float* log_sum = head_or_null(problem.statistics, head_of(half), queries.heads);
      offsets[half] = log_sum == nullptr ? -kInfinity : -*log_sum * kLog2E;
    }
    const float exponent_scale = queries.scale * kLog2E;

    Sums<kKeys> scores{};
    GLOAM_NO_UNROLL
    for (int round = 0; round < gatherer.chosen().stages(kKeys); ++round) {
      const Destinations destinations(gatherer.chosen(), round);
      Gatherer::wait();
      multiply(scores, query, shared.keys[round % kStages]);
      Pairs probabilities[kKeys / 8];
      GLOAM_UNROLL
      for (int group = 0; group < kKeys / 8; ++group) {
        const auto probability = [&](int index) {
          return power_of_two(scores.values[group][index] * exponent_scale + offsets[index / 2]);
        };
        probabilities[group] = {{pack(probability(0), probability(1)), pack(probability(2), probability(3))}};
        shared.probabilities[group][thread_in_warpgroup()] = probabilities[group];
      }
      arrive_at_barrier(kProbabilitiesReady, kThreads);
      gatherer.start_next();
      GLOAM_UNROLL
      for (int group = 0; group < kKeys / 8; ++group) {
        destinations.write(problem.weights, group, kMostHeads, probabilities[group]);
      }
      destinations.note_slots(problem);
    }
  }

  // Each head's output times its gradient, which is what the probabilities' gradients average to.
  GLOAM_DEVICE static Vector<float, 2> mean_gradients(const Problem& problem, const Fragment* gradient) {
    Vector<float, 2> means{};
    GLOAM_UNROLL
    for (int tile = 0; tile < kLatentTiles; ++tile) {
      HeadsOf<const BFloat16> columns = problem.out;
      columns.data += tile * kTileColumns;
      Fragment out[kTileSteps];
      load_heads<kTileSteps>(out, columns, problem.queries.heads);
      GLOAM_UNROLL
      for (int index = 0; index < 4 * kTileSteps; ++index) {
        const Pair one = out[index / 4].pairs[index % 4];
        const Pair other = gradient[tile * kTileSteps + index / 4].pairs[index % 4];
        means.values[index % 2] += first_of(one) * first_of(other) + second_of(one) * second_of(other);
      }
    }
    return {{sum_over_lanes<4>(means.values[0]), sum_over_lanes<4>(means.values[1])}};
  }

  // It gathers before its matmul, and the other warpgroup after its own, so they take turns at the tensor cores.
  GLOAM_DEVICE static void find_score_gradients(const Problem& problem, Shared& shared, Gatherer& gatherer) {
    Fragment gradient[kLatentSteps];
    load_heads<kLatentSteps>(gradient, problem.out_gradient, problem.queries.heads);
    const Vector<float, 2> means = mean_gradients(problem, gradient);

    Sums<kKeys> sums{};
    GLOAM_NO_UNROLL
    for (int round = 0; round < gatherer.chosen().stages(kKeys); ++round) {
      const Destinations destinations(gatherer.chosen(), round);
      Gatherer::wait();
      gatherer.start_next();
      multiply(sums, gradient, shared.keys[round % kStages]);
      sync_barrier(kProbabilitiesReady, kThreads);
      GLOAM_UNROLL
      for (int group = 0; group < kKeys / 8; ++group) {
        const Pairs probabilities = shared.probabilities[group][thread_in_warpgroup()];
        const auto of_head = [&](int half) {
          const auto excess = [&](int index) {
            return (sums.values[group][2 * half + index] - means.values[half]) * problem.queries.scale;
          };
          return pack(first_of(probabilities.values[half]) * excess(0),
                      second_of(probabilities.values[half]) * excess(1));
        };
        destinations.write(problem.weights, group, 0, {{of_head(0), of_head(1)}});
      }
    }
  }
};

const Registration<Weights<true, true>> kHopperWithRope;
const Registration<Weights<true, false>> kHopperWithoutRope;
const Registration<Weights<false, true>> kOthersWithRope;
const Registration<Weights<false, false>> kOthersWithoutRope;

}  // namespace
}  // namespace gloam::kernels::cuda
