// The keys that one query attends to, and their way into shared memory.
#pragma once

#include "kernels/cuda/sparse_attention/problems.h"
#include "kernels/cuda/tiles.h"

namespace gloam::kernels::cuda {

inline constexpr int kLatentTiles = kLatent / kTileColumns;
inline constexpr int kKeyTiles = kLatentTiles + 1;  // the last is the RoPE part's
inline constexpr int kHalfTiles = kLatentTiles / 2;

inline bool has_widths(const SparseKeys& keys, bool with_rope) {
  return keys.latent == kLatent && keys.rope_width == (with_rope ? kRope : 0);
}

class ChosenKeys {
 public:
  GLOAM_DEVICE ChosenKeys(const SparseKeys& keys, int query)
      : keys_(keys), query_(query), first_key_(keys.spans[query].first_key), count_(keys.spans[query].count) {
    if (keys.selection.data == nullptr) return;
    const int32_t* positions = row_of(keys.selection, query);
    count_ = smaller(count_, keys.slots);
    if (count_ == 0 || positions[count_ - 1] >= 0) return;
    for (int used = 0; used < count_;) {
      const int middle = (used + count_) / 2;
      positions[middle] >= 0 ? used = middle + 1 : count_ = middle;
    }
  }

  GLOAM_DEVICE int count() const { return count_; }
  GLOAM_DEVICE int stages(int keys_per_stage) const { return (count_ + keys_per_stage - 1) / keys_per_stage; }

  // The position in a slot, or -1 for an unused one. Nothing here waits for the load, so it can be asked for early.
  GLOAM_DEVICE int position(int slot) const {
    if (slot >= count_) return -1;
    return keys_.selection.data == nullptr ? slot : row_of(keys_.selection, query_)[slot];
  }
  GLOAM_DEVICE int key(int position) const { return first_key_ + position; }

  // Eight neighbouring threads copy a key's part of `kTiles` tiles from `first_tile` on. Position -1 gives zeros.
  template <int kTiles, int kRows>
  GLOAM_DEVICE void copy(int position, Tile<kRows>* tiles, int first_tile, int row) const {
    const int piece = thread_index() % kTilePieces;
    const uint32_t column = first_tile * kTileColumns + piece * kPieceColumns;
    const uint32_t key_row = position < 0 ? 0 : key(position);
    const BFloat16* from = keys_.rows.data + (uint64_t{key_row} * static_cast<uint32_t>(keys_.rows.stride) + column);
    GLOAM_UNROLL
    for (int tile = 0; tile < kTiles; ++tile) {
      copy_async(tiles[first_tile + tile].piece(row, piece), from + tile * kTileColumns, position >= 0);
    }
  }

 private:
  const SparseKeys& keys_;
  int query_;
  int first_key_;
  int count_;
};

// A matmul always has kMostHeads rows. The spare ones read the last head, and write nowhere.
GLOAM_DEVICE const BFloat16* head_or_last(const HeadsOf<const BFloat16>& rows, int head, int heads) {
  return row_of(rows, block_index(), smaller(head, heads - 1));
}
template <typename Value>
GLOAM_DEVICE Value* head_or_null(const HeadsOf<Value>& rows, int head, int heads) {
  return head < heads ? row_of(rows, block_index(), head) : nullptr;
}

// Stores a warpgroup's sums, whose rows are heads.
template <int kColumns>
GLOAM_DEVICE void store_heads(const Sums<kColumns>& sums, HeadsOf<BFloat16> to, int first_column_of_sums, int heads,
                              const float (&factors)[2]) {
  to.data += first_column_of_sums;
  store_sums(sums, {head_or_null(to, upper_row(), heads), head_or_null(to, upper_row() + 8, heads)}, factors);
}

}  // namespace gloam::kernels::cuda
