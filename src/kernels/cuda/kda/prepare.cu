// All of a chunk that needs no state. A block takes one head of one chunk, and each of its warps 16 channels of all
// tokens. So decays stay within a warp, and the warps add up their parts of each tile of pairs.
#include "kernels/cuda/kda/decays.h"
#include "kernels/cuda/kernel.h"

namespace gloam::kernels::cuda::kda {
namespace {

struct PrepareKernel {
  using Problem = Prepare;
  static constexpr int kThreads = kKeyTiles * kWarp;
  [[maybe_unused]] static constexpr int kResidentBlocks = 2;

  using Four = Vector<float, 4>;

  struct Shared {
    SharedRows<kKeyWidth> queries;
    SharedRows<kKeyWidth> keys;
    // Two buffers in turn. In each, every warp's [queries' or keys'][half of the tile][lane][4].
    alignas(16) float parts[2][kKeyTiles][2 * kThreads];
    alignas(16) float key_pairs[kChunkTokens][kChunkTokens + 4];  // A, below its diagonal
    float betas[kChunkTokens];
  };

  struct PairTiles {
    Tile of_queries;
    Tile of_keys;
  };

  static bool fits(const Problem& problem, const Card& /*card*/) { return problem.sizes.supported(); }
  static int64_t blocks(const Problem& problem) { return problem.sizes.chunks * problem.sizes.heads; }

  // Sums one tile of P and of A over the warps. Tiles come row by row, and from the diagonal leftwards.
  GLOAM_DEVICE static void add_up(const PairTiles& own, int row_tile, int column_tile, Shared& shared,
                                  const ChunkRows<BFloat16>& query_pairs) {
    auto& parts = shared.parts[(row_tile * (row_tile + 1) / 2 + row_tile - column_tile) % 2];
    GLOAM_UNROLL
    for (int quarter = 0; quarter < 4; ++quarter) {
      const float (&half)[4] = (quarter < 2 ? own.of_queries : own.of_keys).halves[quarter % 2];
      store(&parts[warp_index()][(quarter * kWarp + lane_index()) * 4], Four{{half[0], half[1], half[2], half[3]}});
    }
    sync_block();

    const int thread = thread_index();
    Vector<float, 2> sum{};
    GLOAM_UNROLL
    for (const auto& part : parts) {
      const auto two = load<Vector<float, 2>>(&part[2 * thread]);
      sum.values[0] += two.values[0];
      sum.values[1] += two.values[1];
    }
    const int lane = thread / 2 % kWarp;
    const int row = row_tile * kTile + lane / 4 + thread % 2 * 8;
    const int column = column_tile * kTile + thread / (2 * kWarp) % 2 * 8 + lane % 4 * 2;
    if (thread >= kThreads / 2) {
      store(&shared.key_pairs[row][column], sum);
    } else if (row < query_pairs.tokens) {
      store(query_pairs[row] + column, pack(column <= row ? sum.values[0] : 0, column < row ? sum.values[1] : 0));
    }
  }

  // The pairs among a tile's own tokens. What lies above the diagonal has no meaning.
  GLOAM_DEVICE static Decays pair_within(const Shared& shared, int tile, const Tile& log_decays, PairTiles& pairs) {
    pairs = {product(shared.queries.left(tile, warp_index()), shared.keys.transposed_right(tile, warp_index())), {}};
    return climb_levels(log_decays, [&](int level, const Tile& factors) {
      const Left scaled_keys = rounded(own_tile(shared.keys, tile) * factors);
      const Tile of_queries =
          product(rounded(own_tile(shared.queries, tile) * factors), as_transposed_right(scaled_keys));
      const Tile of_keys = product(scaled_keys, as_transposed_right(scaled_keys));
      GLOAM_UNROLL
      for (int slot = 0; slot < kSlots; ++slot) {
        if (is_pair_of_level(slot, level)) {
          pairs.of_queries[slot] = of_queries[slot];
          pairs.of_keys[slot] = of_keys[slot];
        }
      }
    });
  }

  // One row of Y = A - Y b A, from its last column to its first.
  GLOAM_DEVICE static void solve(const Shared& shared, int row, BFloat16* out) {
    float solved[kChunkTokens];
    GLOAM_UNROLL
    for (int column = 0; column < kChunkTokens; ++column) {
      solved[column] = column < row ? shared.key_pairs[row][column] : 0;
    }
    GLOAM_UNROLL
    for (int known = kChunkTokens - 1; known > 0; --known) {
      const float weight = solved[known] * shared.betas[known];
      GLOAM_UNROLL
      for (int first = 0; first < known; first += 4) {
        const auto four = load<Four>(&shared.key_pairs[known][first]);
        GLOAM_UNROLL
        for (int index = 0; index < 4; ++index) {
          if (first + index < known) solved[first + index] -= weight * four.values[index];
        }
      }
    }
    GLOAM_UNROLL
    for (int first = 0; first < kChunkTokens; first += kSlots) {
      store(out + first, rounded(tile_of([&](int slot) { return solved[first + slot]; })));
    }
  }

  GLOAM_DEVICE static void run(const Problem& problem, Shared& shared) {
    const int heads = static_cast<int>(problem.sizes.heads);
    const int head = block_index() % heads;
    const Chunk chunk = problem.chunks[block_index() / heads];
    const int thread = thread_index();
    const int warp = warp_index();
    const Prepared& prepared = problem.prepared;
    Scales& scales = prepared.scales[block_index()];
    const auto own_channels = [&](const auto& tensor) { return rows_of(tensor, chunk, head, warp * kTile); };

    shared.queries.request<kThreads>(rows_of(problem.inputs.queries, chunk, head));
    shared.keys.request<kThreads>(rows_of(problem.inputs.keys, chunk, head));
    commit_copies();
    Tile log_decays = load_tile(own_channels(problem.inputs.log_decays), 0);
    if (thread < kChunkTokens) {
      const float beta = thread < chunk.tokens ? *rows_of(problem.inputs.betas, chunk, head)[thread] : 0;
      shared.betas[thread] = beta;
      scales.betas[thread] = beta;
    }
    wait_for_copies<0>();
    sync_block();

    const ChunkRows<BFloat16> query_pairs = rows_of(prepared.pairs, chunk, head);
    Tile writers[kTokenTiles] = {};  // the keys so far, latest first, decayed until the start of the current tile
    Tile before = filled(1);         // the decay from the chunk's start until there
    GLOAM_NO_UNROLL
    for (int tile = 0; tile < kTokenTiles; ++tile) {
      PairTiles within;
      const Decays decays = pair_within(shared, tile, log_decays, within);
      add_up(within, tile, tile, shared, query_pairs);

      const Tile own_queries = own_tile(shared.queries, tile) * decays.since_start;
      const Tile own_keys = own_tile(shared.keys, tile) * decays.since_start;
      store_tile(own_channels(prepared.queries), tile, rounded(own_queries * before));
      store_tile(own_channels(prepared.keys), tile, rounded(own_keys * before));
      before = same_in_all_rows(before * decays.whole);
      const Left reading_queries = rounded(own_queries);
      const Left reading_keys = rounded(own_keys);
      const Tile newest = own_tile(shared.keys, tile) * decays.until_end;
      log_decays = load_tile(own_channels(problem.inputs.log_decays), tile + 1);

      GLOAM_UNROLL
      for (int age = 0; age < kTokenTiles - 1; ++age) {
        if (age >= tile) continue;
        const Right written = as_transposed_right(rounded(writers[age]));
        add_up({product(reading_queries, written), product(reading_keys, written)}, tile, tile - 1 - age, shared,
               query_pairs);
      }
      GLOAM_UNROLL
      for (int age = kTokenTiles - 1; age > 0; --age) writers[age] = writers[age - 1] * decays.whole;
      writers[0] = newest;
    }

    GLOAM_UNROLL
    for (int tile = 0; tile < kTokenTiles; ++tile) {
      store_tile(own_channels(prepared.writers), tile, rounded(writers[kTokenTiles - 1 - tile]));
    }
    store_tile(ChunkRows<float>{scales.decays + warp * kTile, 0, 1}, 0, before);
    sync_block();
    if (thread < chunk.tokens) solve(shared, thread, rows_of(prepared.corrections, chunk, head)[thread]);
  }
};

const Registration<PrepareKernel> kPrepare;

}  // namespace
}  // namespace gloam::kernels::cuda::kda
