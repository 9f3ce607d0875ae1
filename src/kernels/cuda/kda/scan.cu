// Carries the state through the chunks of a run. Tiles are value columns by tokens or by key channels.
#include "kernels/cuda/kda/scan.h"

#include "kernels/cuda/kernel.h"

namespace gloam::kernels::cuda::kda {
namespace {

struct ScanKernel {
  using Problem = Scan;
  static constexpr int kThreads = kScanThreads;

  struct Solving {
    SharedRows<kKeyWidth> keys;
    SharedRows<kScanColumns> values;
    SharedRows<kChunkTokens> corrections;
    alignas(16) float betas[kChunkTokens];
  };
  struct Reading {
    SharedRows<kKeyWidth> queries;
    SharedRows<kChunkTokens> pairs;
  };
  struct Writing {
    SharedRows<kKeyWidth> writers;
    alignas(16) float decays[kKeyWidth];
  };
  struct Shared {
    Solving solving;
    Reading reading;
    Writing writing;
  };

  static bool fits(const Problem& problem, const Card& /*card*/) { return problem.sizes.supported(); }
  static int64_t blocks(const Problem& problem) { return scan_blocks(problem.sizes); }

  GLOAM_DEVICE static void request(Solving& to, const Problem& problem, const ScanPlace& place, int chunk) {
    if (chunk >= place.chunks()) return;
    to.keys.request<kThreads>(place.rows(problem.prepared.keys, chunk));
    to.values.request<kThreads>(place.rows(problem.values, chunk, place.block_column));
    to.corrections.request<kThreads>(place.rows(problem.prepared.corrections, chunk));
    request_floats(to.betas, place.scales(problem.prepared, problem.sizes, chunk).betas);
  }
  GLOAM_DEVICE static void request(Reading& to, const Problem& problem, const ScanPlace& place, int chunk) {
    if (chunk >= place.chunks() || problem.out.data == nullptr) return;
    to.queries.request<kThreads>(place.rows(problem.prepared.queries, chunk));
    to.pairs.request<kThreads>(place.rows(problem.prepared.pairs, chunk));
  }
  GLOAM_DEVICE static void request(Writing& to, const Problem& problem, const ScanPlace& place, int chunk) {
    to.writers.request<kThreads>(place.rows(problem.prepared.writers, chunk));
    request_floats(to.decays, place.scales(problem.prepared, problem.sizes, chunk).decays);
  }

  // E = (I - Y b) (v - K S)
  GLOAM_DEVICE static void solve(const Solving& shared, const Left (&state)[kKeyTiles], Tile (&errors)[kTokenTiles]) {
    Tile reads[kTokenTiles] = {};
    GLOAM_UNROLL
    for (int key = 0; key < kKeyTiles; ++key) {
      GLOAM_UNROLL
      for (int tile = 0; tile < kTokenTiles; ++tile) {
        add_product(reads[tile], state[key], shared.keys.transposed_right(tile, key));
      }
    }
    GLOAM_UNROLL
    for (int tile = kTokenTiles - 1; tile >= 0; --tile) {
      errors[tile] = widened(shared.values.transposed_left(tile, warp_index())) - reads[tile];
      const Left taken = rounded(-errors[tile] * by_column(shared.betas, tile));
      GLOAM_UNROLL
      for (int later = tile; later < kTokenTiles; ++later) {
        add_product(errors[later], taken, shared.corrections.transposed_right(later, tile));
      }
    }
  }

  // out = Q S + P b E, with tokens as rows.
  GLOAM_DEVICE static void read(const Reading& shared, const Left (&state)[kKeyTiles],
                                const Left (&writes)[kTokenTiles], const ChunkRows<float>& out) {
    Tile sums[kTokenTiles] = {};
    GLOAM_UNROLL
    for (int key = 0; key < kKeyTiles; ++key) {
      GLOAM_UNROLL
      for (int tile = 0; tile < kTokenTiles; ++tile) {
        add_product(sums[tile], shared.queries.left(tile, key), as_transposed_right(state[key]));
      }
    }
    GLOAM_UNROLL
    for (int tile = 0; tile < kTokenTiles; ++tile) {
      GLOAM_UNROLL
      for (int later = tile; later < kTokenTiles; ++later) {
        add_product(sums[later], shared.pairs.left(later, tile), as_transposed_right(writes[tile]));
      }
      store_tile(out, tile, sums[tile]);
    }
  }

  // S = D(start, end) S + W' b E
  GLOAM_DEVICE static void write(const Writing& shared, const Left (&writes)[kTokenTiles], Tile (&state)[kKeyTiles]) {
    GLOAM_UNROLL
    for (int key = 0; key < kKeyTiles; ++key) state[key] = state[key] * by_column(shared.decays, key);
    GLOAM_UNROLL
    for (int tile = 0; tile < kTokenTiles; ++tile) {
      GLOAM_UNROLL
      for (int key = 0; key < kKeyTiles; ++key) add_product(state[key], writes[tile], shared.writers.right(tile, key));
    }
  }

  GLOAM_DEVICE static void advance(const Problem& problem, Shared& shared, const ScanPlace& place, int chunk,
                                   Tile (&state)[kKeyTiles]) {
    const bool for_backward = problem.out.data == nullptr;
    Left old_state[kKeyTiles];
    GLOAM_UNROLL
    for (int key = 0; key < kKeyTiles; ++key) {
      old_state[key] = rounded(state[key]);
      if (for_backward) store(place.snapshot(problem.states, problem.sizes, chunk, key), old_state[key]);
    }

    begin_phase([&] { request(shared.writing, problem, place, chunk); });
    Tile errors[kTokenTiles];
    solve(shared.solving, old_state, errors);
    Left writes[kTokenTiles];
    GLOAM_UNROLL
    for (int tile = 0; tile < kTokenTiles; ++tile) {
      writes[tile] = rounded(errors[tile] * by_column(shared.solving.betas, tile));
    }

    begin_phase([&] { request(shared.solving, problem, place, chunk + 1); });
    if (for_backward) {
      GLOAM_UNROLL
      for (int tile = 0; tile < kTokenTiles; ++tile) {
        store_tile(place.rows(problem.errors, chunk, place.warp_column), tile, transposed(rounded(errors[tile])));
      }
    } else {
      read(shared.reading, old_state, writes, place.rows(problem.out, chunk, place.warp_column));
    }

    begin_phase([&] { request(shared.reading, problem, place, chunk + 1); });
    write(shared.writing, writes, state);
  }

  GLOAM_DEVICE static void run(const Problem& problem, Shared& shared) {
    const ScanPlace place = scan_place(problem.sizes, problem.runs);
    request(shared.solving, problem, place, 0);
    commit_copies();
    request(shared.reading, problem, place, 0);
    commit_copies();
    Tile state[kKeyTiles];
    place.load_state(state, problem.initial, place.run.continues != 0 ? 0 : -1);

    GLOAM_NO_UNROLL
    for (int chunk = 0; chunk < place.chunks(); ++chunk) advance(problem, shared, place, chunk, state);

    if (problem.out.data == nullptr || place.run.state_row < 0) return;
    GLOAM_UNROLL
    for (int key = 0; key < kKeyTiles; ++key) {
      GLOAM_UNROLL
      for (int slot = 0; slot < kSlots; ++slot) {
        place.state_element(problem.out, place.run.state_row, key, slot) = state[key][slot];
      }
    }
  }
};

const Registration<ScanKernel> kScan;

}  // namespace
}  // namespace gloam::kernels::cuda::kda
