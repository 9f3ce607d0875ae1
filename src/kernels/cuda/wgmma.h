// Hopper's warpgroup matmuls, on bfloat16 tiles with the 128-byte swizzle. Kernels use them through tiles.h.
#pragma once

#include "kernels/cuda/primitives.h"

namespace gloam::kernels::cuda::wgmma {

// An operand in shared memory. Unless `kTransposed`, the matmul's depth runs along the tile's rows.
template <bool kTransposed>
struct Operand {
  // It starts `offset` bytes into the tiles. A constant offset then costs one addition.
  template <typename Tile>
  GLOAM_DEVICE Operand(const Tile* tiles, uint32_t offset) {
    constexpr uint32_t kToNextTile = kTransposed ? sizeof(Tile) : 16;
    constexpr uint64_t kToNextEightRows = 1024;
    constexpr uint64_t kSwizzle128 = 1;
    const uint32_t low = (shared_address(tiles) >> 4U) + ((offset >> 4U) + (kToNextTile >> 4U << 16U));
    descriptor = low | kToNextEightRows >> 4U << 32U | kSwizzle128 << 62U;
  }

  uint64_t descriptor;
};

GLOAM_DEVICE void fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
GLOAM_DEVICE void fence_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
GLOAM_DEVICE void commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
GLOAM_DEVICE void wait() { asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory"); }

// Keeps the compiler from moving uses of the sums across this point.
template <int kGroups>
GLOAM_DEVICE void pin(float (&sums)[kGroups][4]) {
  GLOAM_UNROLL
  for (auto& group : sums) asm volatile("" : "+f"(group[0]), "+f"(group[1]), "+f"(group[2]), "+f"(group[3])::"memory");
}

#define GLOAM_GROUP(i) "+f"(sums[i][0]), "+f"(sums[i][1]), "+f"(sums[i][2]), "+f"(sums[i][3])
#define GLOAM_SIX_GROUPS(i) \
  GLOAM_GROUP(i), GLOAM_GROUP(i + 1), GLOAM_GROUP(i + 2), GLOAM_GROUP(i + 3), GLOAM_GROUP(i + 4), GLOAM_GROUP(i + 5)
#define GLOAM_GROUPS(i) GLOAM_SIX_GROUPS(i), GLOAM_GROUP(i + 6), GLOAM_GROUP(i + 7)
#define GLOAM_TEN(t) \
  "%" #t "0, %" #t "1, %" #t "2, %" #t "3, %" #t "4, %" #t "5, %" #t "6, %" #t "7, %" #t "8, %" #t "9, "
#define GLOAM_THIRTY GLOAM_TEN() GLOAM_TEN(1) GLOAM_TEN(2)

// sums (+)= left x right, with the left operand in registers or in shared memory. First 48 columns wide.
template <typename Fragment, bool kRight>
  requires requires(Fragment left) { left.pairs; }
GLOAM_DEVICE void multiply(float (&sums)[6][4], const Fragment& left, Operand<kRight> right, bool add) {
  asm volatile("{ .reg .pred add; setp.ne.b32 add, %29, 0;"
               "wgmma.mma_async.sync.aligned.m64n48k16.f32.bf16.bf16 {" GLOAM_TEN() GLOAM_TEN(1) "%20, %21, %22, %23},"
               "{%24, %25, %26, %27}, %28, add, 1, 1, %30; }"
               : GLOAM_SIX_GROUPS(0)
               : "r"(left.pairs[0]), "r"(left.pairs[1]), "r"(left.pairs[2]), "r"(left.pairs[3]), "l"(right.descriptor),
                 "r"(int{add}), "n"(int{kRight}));
}

template <bool kLeft, bool kRight>
GLOAM_DEVICE void multiply(float (&sums)[6][4], Operand<kLeft> left, Operand<kRight> right, bool add) {
  asm volatile("{ .reg .pred add; setp.ne.b32 add, %26, 0;"
               "wgmma.mma_async.sync.aligned.m64n48k16.f32.bf16.bf16 {" GLOAM_TEN() GLOAM_TEN(1) "%20, %21, %22, %23},"
               "%24, %25, add, 1, 1, %27, %28; }"
               : GLOAM_SIX_GROUPS(0)
               : "l"(left.descriptor), "l"(right.descriptor), "r"(int{add}), "n"(int{kLeft}), "n"(int{kRight}));
}

// 64 columns wide
template <typename Fragment, bool kRight>
  requires requires(Fragment left) { left.pairs; }
GLOAM_DEVICE void multiply(float (&sums)[8][4], const Fragment& left, Operand<kRight> right, bool add) {
  asm volatile(
      "{ .reg .pred add; setp.ne.b32 add, %37, 0;"
      "wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 {" GLOAM_THIRTY
      "%30, %31},"
      "{%32, %33, %34, %35}, %36, add, 1, 1, %38; }"
      : GLOAM_GROUPS(0)
      : "r"(left.pairs[0]), "r"(left.pairs[1]), "r"(left.pairs[2]), "r"(left.pairs[3]), "l"(right.descriptor),
        "r"(int{add}), "n"(int{kRight}));
}

template <bool kLeft, bool kRight>
GLOAM_DEVICE void multiply(float (&sums)[8][4], Operand<kLeft> left, Operand<kRight> right, bool add) {
  asm volatile(
      "{ .reg .pred add; setp.ne.b32 add, %34, 0;"
      "wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 {" GLOAM_THIRTY
      "%30, %31},"
      "%32, %33, add, 1, 1, %35, %36; }"
      : GLOAM_GROUPS(0)
      : "l"(left.descriptor), "l"(right.descriptor), "r"(int{add}), "n"(int{kLeft}), "n"(int{kRight}));
}

// 256 columns wide
template <bool kLeft, bool kRight>
GLOAM_DEVICE void multiply(float (&sums)[32][4], Operand<kLeft> left, Operand<kRight> right, bool add) {
  asm volatile(
      "{ .reg .pred add; setp.ne.b32 add, %130, 0;"
      "wgmma.mma_async.sync.aligned.m64n256k16.f32.bf16.bf16 {" GLOAM_THIRTY GLOAM_TEN(3) GLOAM_TEN(4) GLOAM_TEN(5)
          GLOAM_TEN(6) GLOAM_TEN(7) GLOAM_TEN(8) GLOAM_TEN(9) GLOAM_TEN(10)
              GLOAM_TEN(11) "%120, %121, %122, %123, %124, %125, %126, %127}, %128, %129, add, 1, 1, %131, %132; }"
      : GLOAM_GROUPS(0), GLOAM_GROUPS(8), GLOAM_GROUPS(16), GLOAM_GROUPS(24)
      : "l"(left.descriptor), "l"(right.descriptor), "r"(int{add}), "n"(int{kLeft}), "n"(int{kRight}));
}

#undef GLOAM_THIRTY
#undef GLOAM_TEN
#undef GLOAM_GROUPS
#undef GLOAM_SIX_GROUPS
#undef GLOAM_GROUP

}  // namespace gloam::kernels::cuda::wgmma
