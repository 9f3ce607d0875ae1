// Carries the state's gradient back through the chunks of a run. With Z the gradient of the writes:
//
//   Z = (I - Y' b) (P' dout + W dS)    dv = b Z    dS = D(start, end) dS + Q' dout - K' dv
//
// Tiles are value columns by tokens or by key channels.
#include "kernels/cuda/kda/scan.h"
#include "kernels/cuda/kernel.h"

namespace gloam::kernels::cuda::kda {
namespace {

struct ScanBackwardKernel {
  using Problem = ScanBackward;
  static constexpr int kThreads = kScanThreads;

  struct Writing {
    SharedRows<kKeyWidth> writers;
    SharedRows<kScanColumns> out_gradient;
    SharedRows<kChunkTokens> pairs;
  };
  struct Reading {
    SharedRows<kKeyWidth> queries;
    alignas(16) float decays[kKeyWidth];
  };
  struct Solving {
    SharedRows<kKeyWidth> keys;
    SharedRows<kChunkTokens> corrections;
    alignas(16) float betas[kChunkTokens];
  };
  struct Shared {
    Writing writing;
    Reading reading;
    Solving solving;
  };

  static bool fits(const Problem& problem, const Card& /*card*/) { return problem.sizes.supported(); }
  static int64_t blocks(const Problem& problem) { return scan_blocks(problem.sizes); }

  GLOAM_DEVICE static void request(Writing& to, const Problem& problem, const ScanPlace& place, int chunk) {
    if (chunk < 0) return;
    to.writers.request<kThreads>(place.rows(problem.prepared.writers, chunk));
    to.out_gradient.request<kThreads>(place.rows(problem.out_gradient, chunk, place.block_column));
    to.pairs.request<kThreads>(place.rows(problem.prepared.pairs, chunk));
  }
  GLOAM_DEVICE static void request(Reading& to, const Problem& problem, const ScanPlace& place, int chunk) {
    if (chunk < 0) return;
    to.queries.request<kThreads>(place.rows(problem.prepared.queries, chunk));
    request_floats(to.decays, place.scales(problem.prepared, problem.sizes, chunk).decays);
  }
  GLOAM_DEVICE static void request(Solving& to, const Problem& problem, const ScanPlace& place, int chunk) {
    to.keys.request<kThreads>(place.rows(problem.prepared.keys, chunk));
    to.corrections.request<kThreads>(place.rows(problem.prepared.corrections, chunk));
    request_floats(to.betas, place.scales(problem.prepared, problem.sizes, chunk).betas);
  }

  // sums += left x a matrix of tokens by key channels
  GLOAM_DEVICE static void add_to_state(Tile (&sums)[kKeyTiles], const Left& left, const SharedRows<kKeyWidth>& matrix,
                                        int tile) {
    GLOAM_UNROLL
    for (int key = 0; key < kKeyTiles; ++key) add_product(sums[key], left, matrix.right(tile, key));
  }

  // sums += left x one row of tiles of a lower triangle
  GLOAM_DEVICE static void add_to_earlier(Tile (&sums)[kTokenTiles], const Left& left,
                                          const SharedRows<kChunkTokens>& triangle, int tile) {
    GLOAM_UNROLL
    for (int earlier = 0; earlier <= tile; ++earlier) add_product(sums[earlier], left, triangle.right(tile, earlier));
  }

  GLOAM_DEVICE static void retreat(const Problem& problem, Shared& shared, const ScanPlace& place, int chunk,
                                   Tile (&to_state)[kKeyTiles]) {
    begin_phase([&] { request(shared.solving, problem, place, chunk); });
    Tile to_writes[kTokenTiles] = {};
    GLOAM_UNROLL
    for (int key = 0; key < kKeyTiles; ++key) {
      const Left after = rounded(to_state[key]);
      store(place.snapshot(problem.state_gradients, problem.sizes, chunk, key), after);
      GLOAM_UNROLL
      for (int tile = 0; tile < kTokenTiles; ++tile) {
        add_product(to_writes[tile], after, shared.writing.writers.transposed_right(tile, key));
      }
    }
    Left to_out[kTokenTiles];
    GLOAM_UNROLL
    for (int tile = 0; tile < kTokenTiles; ++tile) {
      to_out[tile] = shared.writing.out_gradient.transposed_left(tile, warp_index());
      add_to_earlier(to_writes, to_out[tile], shared.writing.pairs, tile);
    }

    begin_phase([&] { request(shared.writing, problem, place, chunk - 1); });
    GLOAM_UNROLL
    for (int key = 0; key < kKeyTiles; ++key) to_state[key] = to_state[key] * by_column(shared.reading.decays, key);
    GLOAM_UNROLL
    for (int tile = 0; tile < kTokenTiles; ++tile) add_to_state(to_state, to_out[tile], shared.reading.queries, tile);

    begin_phase([&] { request(shared.reading, problem, place, chunk - 1); });
    const Solving& solving = shared.solving;
    GLOAM_UNROLL
    for (int tile = 0; tile < kTokenTiles; ++tile) {
      const Left taken = rounded(-to_writes[tile] * by_column(solving.betas, tile));
      add_to_earlier(to_writes, taken, solving.corrections, tile);
    }
    GLOAM_UNROLL
    for (int tile = 0; tile < kTokenTiles; ++tile) {
      const Tile to_values = to_writes[tile] * by_column(solving.betas, tile);
      add_to_state(to_state, rounded(-to_values), solving.keys, tile);
      store_tile(place.rows(problem.value_gradients, chunk, place.warp_column), tile, transposed(rounded(to_values)));
      store_tile(place.rows(problem.write_gradients, chunk, place.warp_column), tile,
                 transposed(rounded(to_writes[tile])));
    }
  }

  GLOAM_DEVICE static void run(const Problem& problem, Shared& shared) {
    const ScanPlace place = scan_place(problem.sizes, problem.runs);
    const int last = place.chunks() - 1;
    request(shared.writing, problem, place, last);
    commit_copies();
    request(shared.reading, problem, place, last);
    commit_copies();
    Tile to_state[kKeyTiles];
    place.load_state(to_state, problem.kept_gradients, place.run.state_row);

    GLOAM_NO_UNROLL
    for (int chunk = last; chunk >= 0; --chunk) retreat(problem, shared, place, chunk, to_state);
  }
};

const Registration<ScanBackwardKernel> kScanBackward;

}  // namespace
}  // namespace gloam::kernels::cuda::kda
