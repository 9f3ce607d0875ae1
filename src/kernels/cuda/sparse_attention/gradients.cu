// From the weights of a query's keys to the gradients of the queries, and of the keys.
#include "kernels/cuda/kernel.h"
#include "kernels/cuda/sparse_attention/chosen_keys.h"

namespace gloam::kernels::cuda {
namespace {

// Each warpgroup adds up half of the weighted latents, and the first one the RoPE parts too.
template <bool kWithRope>
struct QueryGradients {
  using Problem = SparseQueryGradients;
  static constexpr int kThreads = 2 * kWarpgroup;
  static constexpr int kKeys = kThreads / kTilePieces;
  static constexpr int kStages = 4;

  struct Stage {
    Tile<kKeys> keys[kKeyTiles];
    Tile<kKeys> weights;  // [keys, heads]
  };
  struct Shared {
    Stage stages[kStages];
  };

  static bool fits(const Problem& problem, const Card& /*card*/) {
    return has_widths(problem.keys, kWithRope) && problem.heads <= kMostHeads;
  }
  static int64_t blocks(const Problem& problem) { return problem.queries; }

  GLOAM_DEVICE static void run(const Problem& problem, Shared& shared) {
    const int warpgroup = warpgroup_index();
    if (kWithRope && warpgroup == 0) {
      add_up<true>(problem, shared, warpgroup);
    } else {
      add_up<false>(problem, shared, warpgroup);
    }
  }

  GLOAM_DEVICE static int slot_in(int round) { return round * kKeys + thread_index() / kTilePieces; }

  GLOAM_DEVICE static void gather(const KeyWeights& weights, const ChosenKeys& chosen, int round, int position,
                                  Shared& shared) {
    if (round * kKeys < chosen.count()) {
      Stage& stage = shared.stages[round % kStages];
      const int piece = thread_index() % kTilePieces;
      const int row = weights.by_key ? chosen.key(position) - weights.first_key : slot_in(round);
      copy_async(stage.weights.piece(slot_in(0), piece),
                 row_of(weights.rows, block_index(), position < 0 ? 0 : row) + piece * kPieceColumns, position >= 0);
      chosen.copy<kWithRope ? kKeyTiles : kLatentTiles>(position, stage.keys, 0, slot_in(0));
    }
    commit_copies();
  }

  template <bool kTakesRope>
  GLOAM_DEVICE static void add_up(const Problem& problem, Shared& shared, int warpgroup) {
    const ChosenKeys chosen(problem.keys, block_index());
    GLOAM_UNROLL
    for (int round = 0; round < kStages - 1; ++round) {
      gather(problem.weights, chosen, round, chosen.position(slot_in(round)), shared);
    }
    int position = chosen.position(slot_in(kStages - 1));

    Sums<kLatent / 2> latents{};
    Sums<kRope> rope_parts{};
    GLOAM_NO_UNROLL
    for (int round = 0; round < chosen.stages(kKeys); ++round) {
      wait_for_copies<kStages - 2>();
      publish_tiles();
      sync_barrier(1, kThreads);
      const Stage& stage = shared.stages[round % kStages];
      begin_matmuls(latents, rope_parts);
      GLOAM_UNROLL
      for (int step = 0; step < kKeys / kStep; ++step) {
        const TransposedRowsOf<kKeys> weights{stage.weights, step};
        add_weighted_rows(latents, weights, &stage.keys[warpgroup * kHalfTiles], step);
        if constexpr (kTakesRope) add_weighted_rows(rope_parts, weights, &stage.keys[kLatentTiles], step);
      }
      end_matmuls();
      gather(problem.weights, chosen, round + kStages - 1, position, shared);
      position = chosen.position(slot_in(round + kStages));
      await_matmuls(latents, rope_parts);
    }
    store_heads(latents, problem.latents, warpgroup * kLatent / 2, problem.heads, {1, 1});
    if constexpr (kTakesRope) store_heads(rope_parts, problem.rope_parts, 0, problem.heads, {1, 1});
  }
};

// A warp for each key.
template <int kWidth>
struct KeyGradients {
  using Problem = SumByKey;
  static constexpr int kThreads = 4 * kWarp;
  static constexpr int kPairs = kWidth / (2 * kWarp);
  struct Shared {};

  static bool fits(const Problem& problem, const Card& /*card*/) { return problem.width == kWidth; }
  static int64_t blocks(const Problem& problem) { return (problem.keys + 3) / 4; }

  GLOAM_DEVICE static void run(const Problem& problem, Shared& /*shared*/) {
    const int key = 4 * block_index() + warp_index();
    if (key >= problem.keys) return;
    const int column = 2 * lane_index();
    Vector<float, 2> sums[kPairs]{};
    bool chosen = false;
    for (int first = 0; first < problem.queries; first += kWarp) {
      const int own_slot =
          first + lane_index() < problem.queries ? row_of(problem.slot_of, key)[first + lane_index()] : -1;
      for (uint32_t waiting = ballot(own_slot >= 0); waiting != 0; waiting &= waiting - 1) {
        const int lane = count_bits(~waiting & (waiting - 1));
        const BFloat16* row = row_of(problem.rows, first + lane, shuffle(own_slot, lane)) + column;
        chosen = true;
        GLOAM_UNROLL
        for (int index = 0; index < kPairs; ++index) {
          const auto pair = load<Pair>(row + index * 2 * kWarp);
          sums[index].values[0] += first_of(pair);
          sums[index].values[1] += second_of(pair);
        }
      }
    }
    if (!chosen) return;
    GLOAM_UNROLL
    for (int index = 0; index < kPairs; ++index) {
      float* total = row_of(problem.sums, key) + column + index * 2 * kWarp;
      const auto before = load<Vector<float, 2>>(total);
      store(total,
            Vector<float, 2>{{before.values[0] + sums[index].values[0], before.values[1] + sums[index].values[1]}});
    }
  }
};

const Registration<QueryGradients<true>> kQueriesWithRope;
const Registration<QueryGradients<false>> kQueriesWithoutRope;
const Registration<KeyGradients<kLatent + kRope>> kKeysWithRope;
const Registration<KeyGradients<kLatent>> kKeysWithoutRope;

}  // namespace
}  // namespace gloam::kernels::cuda
