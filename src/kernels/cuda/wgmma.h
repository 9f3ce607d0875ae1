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
template <int kPending>
GLOAM_DEVICE void wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Keeps the compiler from moving uses of the sums across this point.
template <int kGroups>
GLOAM_DEVICE void pin(float (&sums)[kGroups][4]) {
  GLOAM_UNROLL
  for (int index = 0; index < 4 * kGroups; ++index) asm volatile("" : "+f"(sums[index / 4][index % 4])::"memory");
}

// An instruction names each register of its sums. These are those names and their operands, by the number of columns.
// clang-format off
#define GLOAM_GROUP(i) "+f"(sums[i][0]), "+f"(sums[i][1]), "+f"(sums[i][2]), "+f"(sums[i][3])
#define GLOAM_GROUPS(i) GLOAM_GROUP(i), GLOAM_GROUP(i + 1), GLOAM_GROUP(i + 2), GLOAM_GROUP(i + 3)
#define GLOAM_SUMS_32 GLOAM_GROUPS(0)
#define GLOAM_SUMS_48 GLOAM_SUMS_32, GLOAM_GROUP(4), GLOAM_GROUP(5)
#define GLOAM_SUMS_64 GLOAM_SUMS_32, GLOAM_GROUPS(4)
#define GLOAM_SUMS_96 GLOAM_SUMS_64, GLOAM_GROUPS(8)
#define GLOAM_SUMS_128 GLOAM_SUMS_96, GLOAM_GROUPS(12)
#define GLOAM_SUMS_160 GLOAM_SUMS_128, GLOAM_GROUPS(16)
#define GLOAM_SUMS_192 GLOAM_SUMS_160, GLOAM_GROUPS(20)
#define GLOAM_SUMS_224 GLOAM_SUMS_192, GLOAM_GROUPS(24)
#define GLOAM_SUMS_256 GLOAM_SUMS_224, GLOAM_GROUPS(28)
#define GLOAM_NAMES_32 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15"
#define GLOAM_NAMES_48 GLOAM_NAMES_32 ",%16,%17,%18,%19,%20,%21,%22,%23"
#define GLOAM_NAMES_64 GLOAM_NAMES_32 ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define GLOAM_NAMES_96 GLOAM_NAMES_64 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47"
#define GLOAM_NAMES_128 GLOAM_NAMES_96 ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define GLOAM_NAMES_160 GLOAM_NAMES_128 ",%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79"
#define GLOAM_NAMES_192 GLOAM_NAMES_160 ",%80,%81,%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95"
#define GLOAM_NAMES_224 GLOAM_NAMES_192 ",%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111"
#define GLOAM_NAMES_256 GLOAM_NAMES_224 ",%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"

// sums (+)= left x right, with the left operand in registers or in shared memory. The letters are the numbers of the
// operands that follow the sums.
#define GLOAM_MULTIPLY(columns, a, b, c, d, e, f, g)                                                                   \
  template <typename Fragment, bool kRight>                                                                            \
    requires requires(Fragment left) { left.pairs; }                                                                   \
  GLOAM_DEVICE void multiply(float (&sums)[columns / 8][4], const Fragment& left, Operand<kRight> right, bool add) {   \
    asm volatile("{ .reg .pred add; setp.ne.b32 add, %" #f ", 0;"                                                      \
                 "wgmma.mma_async.sync.aligned.m64n" #columns "k16.f32.bf16.bf16 {" GLOAM_NAMES_##columns "},"         \
                 "{%" #a ", %" #b ", %" #c ", %" #d "}, %" #e ", add, 1, 1, %" #g "; }"                                \
                 : GLOAM_SUMS_##columns                                                                                \
                 : "r"(left.pairs[0]), "r"(left.pairs[1]), "r"(left.pairs[2]), "r"(left.pairs[3]),                     \
                   "l"(right.descriptor), "r"(int{add}), "n"(int{kRight}));                                            \
  }                                                                                                                    \
  template <bool kLeft, bool kRight>                                                                                   \
  GLOAM_DEVICE void multiply(float (&sums)[columns / 8][4], Operand<kLeft> left, Operand<kRight> right, bool add) {    \
    asm volatile("{ .reg .pred add; setp.ne.b32 add, %" #c ", 0;"                                                      \
                 "wgmma.mma_async.sync.aligned.m64n" #columns "k16.f32.bf16.bf16 {" GLOAM_NAMES_##columns "},"         \
                 "%" #a ", %" #b ", add, 1, 1, %" #d ", %" #e "; }"                                                    \
                 : GLOAM_SUMS_##columns                                                                                \
                 : "l"(left.descriptor), "l"(right.descriptor), "r"(int{add}), "n"(int{kLeft}), "n"(int{kRight}));     \
  }
// clang-format on

GLOAM_MULTIPLY(32, 16, 17, 18, 19, 20, 21, 22)
GLOAM_MULTIPLY(48, 24, 25, 26, 27, 28, 29, 30)
GLOAM_MULTIPLY(64, 32, 33, 34, 35, 36, 37, 38)
GLOAM_MULTIPLY(96, 48, 49, 50, 51, 52, 53, 54)
GLOAM_MULTIPLY(128, 64, 65, 66, 67, 68, 69, 70)
GLOAM_MULTIPLY(160, 80, 81, 82, 83, 84, 85, 86)
GLOAM_MULTIPLY(192, 96, 97, 98, 99, 100, 101, 102)
GLOAM_MULTIPLY(224, 112, 113, 114, 115, 116, 117, 118)
GLOAM_MULTIPLY(256, 128, 129, 130, 131, 132, 133, 134)

}  // namespace gloam::kernels::cuda::wgmma
