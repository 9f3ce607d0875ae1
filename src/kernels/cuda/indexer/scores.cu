// A block is one warpgroup. It keeps all heads of a group of queries in shared memory, and streams a segment of the
// keys past them. The keys are the rows of each matmul, so the sum over heads runs along a thread's own columns.
// Where two blocks fit a multiprocessor, one sums while the other multiplies.
#include "kernels/cuda/indexer/problems.h"
#include "kernels/cuda/kernel.h"
#include "kernels/cuda/tiles.h"

namespace gloam::kernels::cuda {
namespace {

// Fewer heads than `kHeads`, and narrower ones than `kWidth`, are padded with zeros.
template <int kHeads>
struct Scores {
  using Problem = IndexerScores;

  static constexpr int kThreads = kWarpgroup;
  static constexpr int kResidentBlocks = 2;
  static constexpr int kWidth = 128;
  static constexpr int kTiles = kWidth / kTileColumns;
  static constexpr int kQueries = Problem::group_size_for(kHeads);
  static constexpr int kColumns = kQueries * kHeads;
  static constexpr int kKeys = ScoredGroups::kStrideMultiple;
  static constexpr int kSegmentKeys = 4096;

  struct Shared {
    Tile<kColumns> queries[kTiles];
    Tile<kKeys> keys[2][kTiles];
    float weights[kColumns];
  };

  static bool fits(const Problem& problem, const Card& /*card*/) {
    return problem.heads <= kHeads && Problem::group_size_for(problem.heads) == kQueries && problem.width <= kWidth &&
           problem.width % kPieceColumns == 0;
  }

  static int64_t blocks(const Problem& problem) {
    return problem.batch.count * ((problem.batch.scores.stride + kSegmentKeys - 1) / kSegmentKeys);
  }

  // `source_of` gives a row's index in `table`, or -1 for zeros.
  template <int kRows, typename SourceOf>
  GLOAM_DEVICE static void copy_rows(Tile<kRows> (&to)[kTiles], const BFloat16* table, int width, SourceOf source_of) {
    constexpr int kPieces = kWidth / kPieceColumns;
    const int piece = thread_index() % kPieces;
    GLOAM_UNROLL
    for (int first_row = 0; first_row < kRows; first_row += kThreads / kPieces) {
      const int row = first_row + thread_index() / kPieces;
      const int64_t source = source_of(row);
      const bool present = source >= 0 && piece * kPieceColumns < width;
      copy_async(to[piece / kTilePieces].piece(row, piece % kTilePieces),
                 present ? table + source * width + piece * kPieceColumns : table, present);
    }
  }

  // The index of a column's query and head among all, or -1 for padding.
  GLOAM_DEVICE static int64_t head_of(const Problem& problem, const QueryGroup& group, int column) {
    const int query = column / kHeads;
    const int head = column % kHeads;
    return query < group.size && head < problem.heads ? int64_t{group.first_row + query} * problem.heads + head : -1;
  }

  // Adds the thread's part of one query's scores, for its upper and its lower key.
  GLOAM_DEVICE static void add_heads(float (&scores)[2], const Sums<kColumns>& dots, const float* weights, int query) {
    GLOAM_UNROLL
    for (int head = 0; head < kHeads; head += 8) {
      const int eight = (query * kHeads + head) / 8;
      const auto own = load<Vector<float, 2>>(weights + 8 * eight + first_column());
      GLOAM_UNROLL
      for (int part = 0; part < 4; ++part) {
        scores[part / 2] += own.values[part % 2] * fmaxf(dots.values[eight][part], 0);
      }
    }
  }

  // Two lanes both hold parts of two sums. Each ends with one whole sum, the lane with `mask` set with the second.
  GLOAM_DEVICE static float trade(float first, float second, int mask) {
    const bool takes_second = (lane_index() & mask) != 0;
    return (takes_second ? second : first) + shuffle_xor(takes_second ? first : second, mask);
  }

  // `scores` points to that of the first query and the first key.
  GLOAM_DEVICE static void store_scores(const Sums<kColumns>& dots, const float* weights, float* scores,
                                        int64_t stride) {
    GLOAM_UNROLL
    for (int query = 0; query < kQueries; query += 4) {
      float parts[4][2] = {};
      GLOAM_UNROLL
      for (int offset = 0; offset < 4; ++offset) add_heads(parts[offset], dots, weights, query + offset);
      GLOAM_UNROLL
      for (int half = 0; half < 2; ++half) {
        const float near = trade(parts[0][half], parts[1][half], 1);
        const float far = trade(parts[2][half], parts[3][half], 1);
        scores[(query + lane_index() % 4) * stride + upper_row() + 8 * half] = trade(near, far, 2);
      }
    }
  }

  GLOAM_DEVICE static void run(const Problem& problem, Shared& shared) {
    const ScoredGroups& batch = problem.batch;
    const int group_index = block_index() % static_cast<int>(batch.count);  // neighbours read the same keys
    const QueryGroup group = batch.groups[group_index];
    const int begin = block_index() / static_cast<int>(batch.count) * kSegmentKeys;
    const int end = smaller(begin + kSegmentKeys, group.keys.count);
    if (group.keys.count <= batch.slots || begin >= end) return;

    const auto fetch_keys = [&](int first) {
      copy_rows(shared.keys[first / kKeys % 2], problem.keys, problem.width,
                [&](int row) { return first + row < end ? group.keys.first_key + first + row : -1; });
      commit_copies();
    };
    copy_rows(shared.queries, problem.queries, problem.width, [&](int row) { return head_of(problem, group, row); });
    fetch_keys(begin);
    for (int column = thread_index(); column < kColumns; column += kThreads) {
      const int64_t head = head_of(problem, group, column);
      shared.weights[column] = head >= 0 ? problem.weights[head] : 0;
    }
    float* scores = row_of(batch.scores, int64_t{group_index} * kQueries);

    Sums<kColumns> dots{};
    GLOAM_NO_UNROLL
    for (int first = begin; first < end; first += kKeys) {
      wait_for_copies<0>();
      publish_tiles();
      sync_block();  // these keys are in, and all warps are done with those before
      if (first + kKeys < end) fetch_keys(first + kKeys);

      begin_matmuls(dots);
      GLOAM_UNROLL
      for (int step = 0; step < kWidth / kStep; ++step) {
        multiply_by_rows(dots, ColumnsOf{shared.keys[first / kKeys % 2], step}, shared.queries, step);
      }
      finish_matmuls(dots);
      store_scores(dots, shared.weights, scores + first, batch.scores.stride);
    }
  }
};

const Registration<Scores<32>> kUpTo32Heads;
const Registration<Scores<64>> kUpTo64Heads;

}  // namespace
}  // namespace gloam::kernels::cuda
