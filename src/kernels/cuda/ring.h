// Slots in shared memory, which some warps of a block fill while others read them. Both sides count the same turns
// from 0, and a turn has the slot of its remainder.
#pragma once

#include "kernels/cuda/tiles.h"

namespace gloam::kernels::cuda {

// How a turn ends: with `end_copies`, after copy_async, or with `end_stores`, after stores and copy_tile.
enum class Filling : uint8_t { kCopies, kStores };

template <typename Slot, int kSlots>
struct Ring {
  Slot slots[kSlots];
  Arrivals filled[kSlots];
  Arrivals freed[kSlots];

  // All threads call this, and then meet at a barrier. A turn is filled by one warpgroup, and read by two.
  GLOAM_DEVICE void open(Filling kind) {
    if (thread_index() >= kSlots) return;
    expect_arrivals(filled[thread_index()], kind == Filling::kCopies ? kWarpgroup : kWarps);
    expect_arrivals(freed[thread_index()], 2 * kWarps);
  }

  GLOAM_DEVICE Slot& claim(uint32_t turn) {
    if (const auto lap = static_cast<int>(turn / kSlots); lap > 0) wait_for_phase(freed[turn % kSlots], lap - 1);
    return slots[turn % kSlots];
  }
  GLOAM_DEVICE Arrivals& filling(uint32_t turn) { return filled[turn % kSlots]; }
  GLOAM_DEVICE void end_copies(uint32_t turn) { arrive_after_copies(filling(turn)); }
  GLOAM_DEVICE void end_stores(uint32_t turn) { arrive_as_warp(filling(turn)); }

  GLOAM_DEVICE const Slot& take(uint32_t turn) {
    wait_for_phase(filling(turn), static_cast<int>(turn / kSlots));
    publish_tiles();
    return slots[turn % kSlots];
  }
  // Once the warp's matmuls on it are over.
  GLOAM_DEVICE void release(uint32_t turn) { arrive_as_warp(freed[turn % kSlots]); }

 private:
  static constexpr int kWarps = kWarpgroup / kWarp;

  GLOAM_DEVICE static void arrive_as_warp(Arrivals& arrivals) {
    sync_warp();
    if (lane_index() == 0) arrive(arrivals);
  }
};

}  // namespace gloam::kernels::cuda
