// What the forward and the backward scan share. A block follows one run for some columns of one head's state. Each of
// its warps keeps 16 of them in registers, transposed, so that they are the left operand of every matmul.
//
// A chunk takes three phases, each with its own shared memory. While one computes, the next two are being copied.
#pragma once

#include "kernels/cuda/kda/tiles.h"

namespace gloam::kernels::cuda::kda {

inline constexpr int kScanThreads = kScanColumns / kTile * kWarp;

inline int64_t scan_blocks(const Sizes& sizes) { return sizes.runs * sizes.heads * (sizes.value_width / kScanColumns); }

struct ScanPlace {
  Run run;
  int head;
  int block_column;  // the first of the block's columns
  int warp_column;

  GLOAM_DEVICE int chunks() const { return static_cast<int>((run.tokens + kChunkTokens - 1) / kChunkTokens); }

  template <typename Value>
  GLOAM_DEVICE ChunkRows<Value> rows(const HeadsOf<Value>& tensor, int chunk, int first_column = 0) const {
    const int64_t done = int64_t{chunk} * kChunkTokens;
    return rows_of(tensor, {run.first_row + done, smaller<int64_t>(run.tokens - done, kChunkTokens)}, head,
                   first_column);
  }

  GLOAM_DEVICE const Scales& scales(const Prepared& prepared, const Sizes& sizes, int chunk) const {
    return prepared.scales[(run.first_chunk + chunk) * sizes.heads + head];
  }

  // Where one slot of the warp's state lies, in a tensor that has a row for each key channel from `first_row` on.
  GLOAM_DEVICE float& state_element(const Wide& tensor, int64_t first_row, int key_tile, int slot) const {
    return row_of(tensor, first_row + key_tile * kTile + column_of_slot(slot), head)[warp_column + row_of_slot(slot)];
  }

  // Zeros for a negative row.
  GLOAM_DEVICE void load_state(Tile (&state)[kKeyTiles], const Wide& tensor, int64_t first_row) const {
    GLOAM_UNROLL
    for (int key = 0; key < kKeyTiles; ++key) {
      state[key] = tile_of([&](int slot) { return first_row < 0 ? 0 : state_element(tensor, first_row, key, slot); });
    }
  }

  GLOAM_DEVICE BFloat16* snapshot(BFloat16* snapshots, const Sizes& sizes, int chunk, int key_tile) const {
    return snapshots + snapshot_offset(sizes, run.first_chunk + chunk, head, warp_column / kTile, key_tile);
  }
};

GLOAM_DEVICE ScanPlace scan_place(const Sizes& sizes, const Run* runs) {
  const int heads = static_cast<int>(sizes.heads);
  const int shares = static_cast<int>(sizes.value_width / kScanColumns);
  const int column = block_index() % shares * kScanColumns;
  return {runs[block_index() / shares / heads], block_index() / shares % heads, column, column + warp_index() * kTile};
}

template <int kCount>
GLOAM_DEVICE void request_floats(float (&to)[kCount], const float (&from)[kCount]) {
  if (const int first = 4 * thread_index(); first < kCount) copy_async(&to[first], &from[first]);
}

// Once this phase's operands are there and all warps have left the phase before, `refill` may reuse that one's memory.
template <typename Refill>
GLOAM_DEVICE void begin_phase(const Refill& refill) {
  wait_for_copies<1>();
  sync_block();
  refill();
  commit_copies();
}

}  // namespace gloam::kernels::cuda::kda
