// The decay between two tokens of a tile, as a product of two factors of at most 1, so that none can overflow.
//
// At level l the tokens fall into blocks of 2^l. Any two tokens lie in the two halves of a block of the next level for
// just one l. The decay between them is that from the earlier one to the middle, times that from there to the later
// one. So each token has one factor a level, and all pairs of a level are one matmul on the tensor cores.
#pragma once

#include "kernels/cuda/kda/tiles.h"

namespace gloam::kernels::cuda::kda {

inline constexpr int kLevels = 4;

// The halves of the top level are in one lane's slots, and those of the others in different lanes.
inline constexpr int kTopLevel = kLevels - 1;

GLOAM_DEVICE bool in_later_half(int slot, int level) {
  return level == kTopLevel ? (slot & 2) != 0 : (lane_index() & 4 << level) != 0;
}

// For a tile of tokens by tokens.
GLOAM_DEVICE bool is_pair_of_level(int slot, int level) {
  const bool in_diagonal_quarter = slot / 4 == slot / 2 % 2;
  if (level == kTopLevel) return !in_diagonal_quarter;
  return in_diagonal_quarter && (row_of_slot(0) ^ column_of_slot(level == 0 ? slot % 2 : 0)) >> level == 1;
}

// Each row gets its counterpart in the other half.
GLOAM_DEVICE Tile from_other_half(const Tile& tile, int level) {
  return tile_of([&](int slot) { return level == kTopLevel ? tile[slot ^ 2] : shuffle_xor(tile[slot], 4 << level); });
}

// For a tile whose rows are equal, this changes nothing, and lets the compiler keep it in half the registers.
GLOAM_DEVICE Tile same_in_all_rows(const Tile& tile) {
  return tile_of([&](int slot) { return tile[slot & ~2]; });
}

// Each row gets the sum of all.
GLOAM_DEVICE Tile sum_of_rows(Tile tile) {
  GLOAM_UNROLL
  for (int level = 0; level < kLevels; ++level) tile = tile + from_other_half(tile, level);
  return same_in_all_rows(tile);
}

// The warp's channels of some queries or keys. They are read anew for each use, to spare registers.
GLOAM_DEVICE Tile own_tile(const SharedRows<kKeyWidth>& rows, int tile) {
  return widened(rows.left(tile, warp_index()));
}

// Tokens by channels, within the blocks of some level.
struct Decays {
  Tile since_start;  // the token's own included
  Tile until_end;
  Tile whole;

  GLOAM_DEVICE Tile to_middle(int level) const {
    return tile_of([&](int slot) { return in_later_half(slot, level) ? since_start[slot] : until_end[slot]; });
  }

  GLOAM_DEVICE void join_halves(int level) {
    const Tile other = from_other_half(whole, level);
    since_start = since_start * tile_of([&](int slot) { return in_later_half(slot, level) ? other[slot] : 1.0F; });
    until_end = until_end * tile_of([&](int slot) { return in_later_half(slot, level) ? 1.0F : other[slot]; });
    whole = whole * other;
  }
};

// Calls visit(level, each token's factor) for every level, and returns the decays within the whole tile.
template <typename Visit>
GLOAM_DEVICE Decays climb_levels(const Tile& log_decays, const Visit& visit) {
  const Tile own = tile_of([&](int slot) { return power_of_two(log_decays[slot] * kLog2E); });
  Decays decays{own, filled(1), own};
  const auto take = [&](int level) {
    visit(level, decays.to_middle(level));
    decays.join_halves(level);
  };
  GLOAM_NO_UNROLL  // or the compiler overlaps the levels, and runs out of registers
      for (int level = 0; level < kTopLevel; ++level) take(level);
  take(kTopLevel);
  return {decays.since_start, decays.until_end, same_in_all_rows(decays.whole)};
}

GLOAM_DEVICE Decays tile_decays(const Tile& log_decays) {
  return climb_levels(log_decays, [](int /*level*/, const Tile& /*factors*/) {});
}

}  // namespace gloam::kernels::cuda::kda
