// One warpgroup, the scorer, turns each stage of keys into softmax weights. Two mixers each add up half of the
// weighted latents, and then gather a later stage into the memory that they are done with.
#include "kernels/cuda/kernel.h"
#include "kernels/cuda/softmax.h"
#include "kernels/cuda/sparse_attention/chosen_keys.h"

namespace gloam::kernels::cuda {
namespace {

// On Hopper the scorer borrows registers from the mixers to hold the query's latents, which leaves room for four
// stages. With 64 keys in a stage, and not 48, its scores would not fit beside them.
template <bool kHopper, bool kWithRope>
struct Forward {
  using Problem = SparseAttention;
  static constexpr int kThreads = 3 * kWarpgroup;
  static constexpr int kKeys = kHopper ? 48 : 32;
  static constexpr int kStages = kHopper ? 4 : 2;
  static constexpr int kHeldTiles = kHopper ? kLatentTiles : 0;
  static constexpr int kUsedTiles = kWithRope ? kKeyTiles : kLatentTiles;
  static constexpr int kRowsAtOnce = kWarpgroup / kTilePieces;
  enum Barrier : uint8_t { kAmongScorers = 1, kAmongMixers, kTotalsReady, kWeightsReady };  // the last for each stage

  struct Shared {
    Tile<kKeys> keys[kStages][kKeyTiles];
    Tile<kMostHeads> queries[kKeyTiles - kHeldTiles];
    float decays[kStages][kMostHeads];
    float inverse_totals[kMostHeads];
    Arrivals gathered[kStages];

    // [keys, heads]. They take the place of the keys' RoPE parts, which only the scores need.
    GLOAM_DEVICE Tile<kKeys>& weights(int stage) { return keys[stage][kLatentTiles]; }
  };

  static bool fits(const Problem& problem, const Card& card) {
    return kHopper == (card.capability == 90) && has_widths(problem.keys, kWithRope) &&
           problem.queries.heads <= kMostHeads;
  }
  static int64_t blocks(const Problem& problem) { return problem.queries.count; }

  GLOAM_DEVICE static void run(const Problem& problem, Shared& shared) {
    if constexpr (compiles_here(kHopper)) {
      if (thread_index() < kStages) expect_arrivals(shared.gathered[thread_index()], 2 * kWarpgroup);
      sync_block();
      const int warpgroup = warpgroup_index();
      if (warpgroup == 0) {
        take_registers<184>();
        score(problem, shared);
      } else {
        give_up_registers<160>();
        mix(problem, shared, warpgroup - 1);
      }
    }
  }

  GLOAM_DEVICE static void copy_queries(const SparseQueries& queries, Shared& shared) {
    const int piece = thread_index() % kTilePieces;
    GLOAM_NO_UNROLL
    for (int head = thread_index() / kTilePieces; head < kMostHeads; head += kRowsAtOnce) {
      GLOAM_UNROLL
      for (int tile = kHeldTiles; tile < kUsedTiles; ++tile) {
        const BFloat16* from = tile < kLatentTiles
                                   ? head_or_last(queries.latents, head, queries.heads) + tile * kTileColumns
                                   : head_or_last(queries.rope_parts, head, queries.heads);
        copy_async(shared.queries[tile - kHeldTiles].piece(head, piece), from + piece * kPieceColumns);
      }
    }
    commit_copies();
  }

  GLOAM_DEVICE static void multiply_scores(Sums<kKeys>& scores, const Fragment* held, Shared& shared, int stage) {
    begin_matmuls(scores);
    GLOAM_UNROLL
    for (int index = 0; index < kHeldTiles * kTileSteps; ++index) {
      multiply_by_rows(scores, held[index], shared.keys[stage], index);
    }
    GLOAM_UNROLL
    for (int index = kHeldTiles * kTileSteps; index < kUsedTiles * kTileSteps; ++index) {
      multiply_by_rows(scores, ColumnsOf{shared.queries, index - kHeldTiles * kTileSteps}, shared.keys[stage], index);
    }
    finish_matmuls(scores);
  }

  GLOAM_DEVICE static void score(const Problem& problem, Shared& shared) {
    const SparseQueries& queries = problem.queries;
    const int head = upper_row();
    copy_queries(queries, shared);
    Fragment held[kHeldTiles * kTileSteps + 1];
    load_fragments<kHeldTiles * kTileSteps>(held, head_or_last(queries.latents, head, queries.heads),
                                            head_or_last(queries.latents, head + 8, queries.heads));
    const int count = ChosenKeys(problem.keys, block_index()).count();
    wait_for_copies<0>();
    publish_tiles();
    sync_barrier(kAmongScorers, kWarpgroup);

    Softmax softmax;
    Sums<kKeys> scores{};
    GLOAM_NO_UNROLL
    for (int round = 0; round * kKeys < count; ++round) {
      const int stage = round % kStages;
      wait_for_phase(shared.gathered[stage], round / kStages);
      publish_tiles();
      multiply_scores(scores, held, shared, stage);
      if (const int used = count - round * kKeys; used < kKeys) {
        hide_scores(scores, [&](int /*half*/, int key) { return key >= used; });
      }
      GLOAM_UNROLL
      for (int half = 0; half < 2; ++half) {
        const float decay = softmax.advance(scores, half, queries.scale * kLog2E);
        if (first_column() == 0) shared.decays[stage][head + 8 * half] = decay;
      }
      if constexpr (kWithRope) sync_barrier(kAmongScorers, kWarpgroup);  // all have read the RoPE parts
      GLOAM_UNROLL
      for (int index = 0; index < kKeys / 4; ++index) {
        const float* pair = &scores.values[index / 2][index % 2 * 2];
        store(shared.weights(stage).piece(index / 2 * 8 + lane_index() / 4, first_row_of_warp() / 8 + index % 2) +
                  first_column(),
              transpose_matrix(pack(pair[0], pair[1])));
      }
      publish_tiles();
      arrive_at_barrier(kWeightsReady + stage, kThreads);
    }
    finish_softmax(softmax, problem, shared);
    arrive_at_barrier(kTotalsReady, kThreads);
  }

  GLOAM_DEVICE static void finish_softmax(const Softmax& softmax, const Problem& problem, Shared& shared) {
    GLOAM_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int head = upper_row() + 8 * half;
      const float inverse =
          softmax.finish(half, problem.queries.scale, head_or_null(problem.statistics, head, problem.queries.heads));
      if (first_column() == 0) shared.inverse_totals[head] = inverse;
    }
  }

  struct Positions {
    int of_row[kKeys / kRowsAtOnce];
  };

  GLOAM_DEVICE static Positions positions_for(const ChosenKeys& chosen, int round) {
    Positions positions;
    GLOAM_UNROLL
    for (int index = 0; index < kKeys / kRowsAtOnce; ++index) {
      positions.of_row[index] =
          chosen.position(round * kKeys + index * kRowsAtOnce + thread_in_warpgroup() / kTilePieces);
    }
    return positions;
  }

  // A mixer takes its own half of the latents, and the RoPE parts of every other row.
  GLOAM_DEVICE static void gather(const ChosenKeys& chosen, const Positions& positions, Shared& shared, int stage,
                                  int mixer) {
    GLOAM_UNROLL
    for (int index = 0; index < kKeys / kRowsAtOnce; ++index) {
      const int row = index * kRowsAtOnce + thread_in_warpgroup() / kTilePieces;
      chosen.copy<kHalfTiles>(positions.of_row[index], shared.keys[stage], mixer * kHalfTiles, row);
      if (kWithRope && index % 2 == mixer) {
        chosen.copy<1>(positions.of_row[index], shared.keys[stage], kLatentTiles, row);
      }
    }
    arrive_after_copies(shared.gathered[stage]);
  }

  GLOAM_DEVICE static void mix(const Problem& problem, Shared& shared, int mixer) {
    const ChosenKeys chosen(problem.keys, block_index());
    const int rounds = chosen.stages(kKeys);
    GLOAM_UNROLL
    for (int round = 0; round < kStages; ++round) {
      if (round < rounds) gather(chosen, positions_for(chosen, round), shared, round, mixer);
    }
    Sums<kLatent / 2> sums{};
    GLOAM_NO_UNROLL
    for (int round = 0; round < rounds; ++round) {
      const int stage = round % kStages;
      const Positions later = positions_for(chosen, round + kStages);
      sync_barrier(kWeightsReady + stage, kThreads);
      shrink(sums, shared.decays[stage][upper_row()], shared.decays[stage][upper_row() + 8]);
      begin_matmuls(sums);
      GLOAM_UNROLL_ON_HOPPER
      for (int step = 0; step < kKeys / kStep; ++step) {
        add_weighted_rows(sums, TransposedRowsOf<kKeys>{shared.weights(stage), step},
                          &shared.keys[stage][mixer * kHalfTiles], step);
      }
      finish_matmuls(sums);
      if (round + kStages >= rounds) continue;
      sync_barrier(kAmongMixers, 2 * kWarpgroup);
      gather(chosen, later, shared, stage, mixer);
    }
    sync_barrier(kTotalsReady, kThreads);
    store_heads(sums, problem.out, mixer * kLatent / 2, problem.queries.heads,
                {shared.inverse_totals[upper_row()], shared.inverse_totals[upper_row() + 8]});
  }
};

const Registration<Forward<true, true>> kHopperWithRope;
const Registration<Forward<true, false>> kHopperWithoutRope;
const Registration<Forward<false, true>> kOthersWithRope;
const Registration<Forward<false, false>> kOthersWithoutRope;

}  // namespace
}  // namespace gloam::kernels::cuda
