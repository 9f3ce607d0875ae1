// Matmuls of a warpgroup, which is four neighbouring warps, on tiles in shared memory.
//
// On sm_90a they are wgmma instructions. Elsewhere they are built from ldmatrix and mma, with the same layouts, so one
// kernel serves both. A matmul has 64 rows: warp w has rows 16w to 16w + 15, and lane l has of those row l / 4 and
// the one 8 below it, at columns 2 * (l % 4) and the next of every 8.
#pragma once

#include "kernels/cuda/values.h"

// For a loop of wide matmuls. Each is one instruction on Hopper, and elsewhere so many that registers run short.
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#include "kernels/cuda/wgmma.h"
#define GLOAM_UNROLL_ON_HOPPER GLOAM_UNROLL
#else
#define GLOAM_UNROLL_ON_HOPPER GLOAM_NO_UNROLL
#endif

namespace gloam::kernels::cuda {

inline constexpr int kWarpgroup = 4 * kWarp;
inline constexpr int kTileColumns = 64;
inline constexpr int kPieceColumns = 8;  // 16 bytes
inline constexpr int kTilePieces = kTileColumns / kPieceColumns;
inline constexpr int kStep = 16;  // the depth of one instruction
inline constexpr int kTileSteps = kTileColumns / kStep;

// Whether to compile the version of a kernel that is for Hopper, or the one for other cards. The emulator takes both.
constexpr bool compiles_here([[maybe_unused]] bool for_hopper) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  return for_hopper;
#elif defined(__CUDA_ARCH__)
  return !for_hopper;
#else
  return true;
#endif
}

// The pieces of each row are permuted by its number, so that a column of 8 pieces lies in all banks.
template <int kRows>
struct alignas(1024) Tile {
  BFloat16 values[kRows][kTileColumns];

  GLOAM_DEVICE BFloat16* piece(int row, int index) { return &values[row][(index ^ (row % 8)) * kPieceColumns]; }
  GLOAM_DEVICE const BFloat16* piece(int row, int index) const {
    return &values[row][(index ^ (row % 8)) * kPieceColumns];
  }
};

// One thread's part of a matmul: for every 8 columns, two values of its upper row and then two of its lower row.
template <int kColumns>
struct Sums {
  float values[kColumns / 8][4];
};

// One thread's part of 16 columns of a left operand: upper row, lower row, and the same 8 columns on.
struct Fragment {
  Pair pairs[4];
};

GLOAM_DEVICE int warpgroup_index() { return shuffle(thread_index() / kWarpgroup, 0); }  // known to be uniform
GLOAM_DEVICE int thread_in_warpgroup() { return thread_index() % kWarpgroup; }
GLOAM_DEVICE int first_row_of_warp() { return thread_in_warpgroup() / kWarp * 16; }
GLOAM_DEVICE int upper_row() { return first_row_of_warp() + lane_index() / 4; }
GLOAM_DEVICE int first_column() { return lane_index() % 4 * 2; }

// The kinds of left operand in shared memory: 16 columns of tiles that stand side by side, or the transpose of 16 of
// its rows.
struct ColumnsOf {
  const Tile<64>* tiles;
  int step;
};
template <int kRows>
struct TransposedRowsOf {
  const Tile<kRows>& tile;
  int step;
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// The instructions read tiles and write sums in the background, from `begin_matmuls` to `await_matmuls`.
template <typename... Operands>
GLOAM_DEVICE void begin_matmuls(Operands&... sums) {
  (wgmma::pin(sums.values), ...);
  wgmma::fence();
}
GLOAM_DEVICE void end_matmuls() { wgmma::commit(); }
// All but the latest `kPending` groups, each of which `end_matmuls` has closed.
template <int kPending = 0, typename... Operands>
GLOAM_DEVICE void await_matmuls(Operands&... sums) {
  wgmma::wait<kPending>();
  (wgmma::pin(sums.values), ...);
}

// Goes between writing a tile and the barrier before its matmul.
GLOAM_DEVICE void publish_tiles() { wgmma::fence_shared(); }

template <int kCount>
GLOAM_DEVICE void take_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}
template <int kCount>
GLOAM_DEVICE void give_up_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}

template <int kRows>
GLOAM_DEVICE wgmma::Operand<false> columns_of(const Tile<kRows>* tiles, int step) {
  return {tiles,
          static_cast<uint32_t>(step / kTileSteps * sizeof *tiles + step % kTileSteps * kStep * sizeof(BFloat16))};
}
template <int kRows>
GLOAM_DEVICE wgmma::Operand<true> rows_of(const Tile<kRows>* tiles, int step) {
  return {tiles, static_cast<uint32_t>(step * kStep * sizeof tiles->values[0])};
}

GLOAM_DEVICE const Fragment& operand(const Fragment& left) { return left; }
GLOAM_DEVICE wgmma::Operand<false> operand(ColumnsOf left) { return columns_of(left.tiles, left.step); }
template <int kRows>
GLOAM_DEVICE wgmma::Operand<true> operand(TransposedRowsOf<kRows> left) {
  return rows_of(&left.tile, left.step);
}

template <int kColumns, int kRows, typename Left>
GLOAM_DEVICE void multiply_by_rows(Sums<kColumns>& sums, const Left& left, const Tile<kRows>* right, int step,
                                   bool continues = false) {
  wgmma::multiply(sums.values, operand(left), columns_of(right, step), continues || step > 0);
}

template <int kColumns, int kRows, typename Left>
GLOAM_DEVICE void add_weighted_rows(Sums<kColumns>& sums, const Left& left, const Tile<kRows>* right, int step) {
  wgmma::multiply(sums.values, operand(left), rows_of(right, step), true);
}

#else

template <typename... Operands>
GLOAM_DEVICE void begin_matmuls(Operands&... /*sums*/) {}
GLOAM_DEVICE void end_matmuls() {}
template <int kPending = 0, typename... Operands>
GLOAM_DEVICE void await_matmuls(Operands&... /*sums*/) {}
GLOAM_DEVICE void publish_tiles() {}
template <int kCount>
GLOAM_DEVICE void take_registers() {}
template <int kCount>
GLOAM_DEVICE void give_up_registers() {}

GLOAM_DEVICE Fragment operand(const Fragment& left) { return left; }
GLOAM_DEVICE Fragment operand(ColumnsOf left) {
  Fragment fragment;
  load_matrices(fragment.pairs,
                left.tiles[left.step / kTileSteps].piece(first_row_of_warp() + lane_index() % 16,
                                                         left.step % kTileSteps * 2 + lane_index() / 16));
  return fragment;
}
template <int kRows>
GLOAM_DEVICE Fragment operand(TransposedRowsOf<kRows> left) {
  const int lane = lane_index();
  Fragment fragment;
  load_matrices_transposed(fragment.pairs, left.tile.piece(left.step * kStep + lane / 16 * 8 + lane % 8,
                                                           first_row_of_warp() / kPieceColumns + lane / 8 % 2));
  return fragment;
}

// sums[i, j] += the product of row i of `left` with row j of `right`, over the 16 columns of `step`. Step 0 starts from
// zero, unless it `continues`.
template <int kColumns, int kRows, typename Left>
GLOAM_DEVICE void multiply_by_rows(Sums<kColumns>& sums, const Left& left, const Tile<kRows>* right, int step,
                                   bool continues = false) {
  if (step == 0 && !continues) sums = {};
  const Fragment fragment = operand(left);
  const int lane = lane_index();
  GLOAM_UNROLL
  for (int row = 0; row < kColumns; row += 16) {
    Pair pairs[4];
    load_matrices(pairs,
                  right[step / kTileSteps].piece(row + lane / 16 * 8 + lane % 8, step % kTileSteps * 2 + lane / 8 % 2));
    multiply_add(sums.values[row / 8], fragment.pairs, pairs[0], pairs[1]);
    multiply_add(sums.values[row / 8 + 1], fragment.pairs, pairs[2], pairs[3]);
  }
}

// sums += `left` times the 16 rows of `step`, of tiles that stand side by side
template <int kColumns, int kRows, typename Left>
GLOAM_DEVICE void add_weighted_rows(Sums<kColumns>& sums, const Left& left, const Tile<kRows>* right, int step) {
  const Fragment fragment = operand(left);
  const int lane = lane_index();
  GLOAM_UNROLL
  for (int piece = 0; piece < kColumns / kPieceColumns; piece += 2) {
    Pair pairs[4];
    load_matrices_transposed(
        pairs, right[piece / kTilePieces].piece(step * kStep + lane % 16, piece % kTilePieces + lane / 16));
    multiply_add(sums.values[piece], fragment.pairs, pairs[0], pairs[1]);
    multiply_add(sums.values[piece + 1], fragment.pairs, pairs[2], pairs[3]);
  }
}

#endif

template <int kColumns>
GLOAM_DEVICE void finish_matmuls(Sums<kColumns>& sums) {
  end_matmuls();
  await_matmuls(sums);
}

// From two rows in global memory.
template <int kSteps>
GLOAM_DEVICE void load_fragments(Fragment* to, const BFloat16* upper, const BFloat16* lower) {
  GLOAM_UNROLL
  for (int step = 0; step < kSteps; ++step) {
    GLOAM_UNROLL
    for (int part = 0; part < 4; ++part) {
      const BFloat16* row = (part % 2 == 0 ? upper : lower) + first_column();
      to[step].pairs[part] = load<Pair>(row + step * kStep + part / 2 * 8);
    }
  }
}

// From a lane's pairs of 8 columns and of the next 8, to four neighbouring values from `traded_column` on. Stores of
// those fill whole sectors of 32 bytes.
GLOAM_DEVICE Vector<Pair, 2> trade_pairs(Pair first, Pair second) {
  const bool odd = lane_index() % 2 == 1;
  const Pair traded = shuffle_xor(odd ? first : second, 1);
  return {{odd ? traded : first, odd ? second : traded}};
}
GLOAM_DEVICE int traded_column() { return lane_index() % 2 == 1 ? 8 + first_column() - 2 : first_column(); }

// To two rows in global memory, each times its factor. A null one is skipped.
template <int kColumns>
GLOAM_DEVICE void store_sums(const Sums<kColumns>& sums, BFloat16* const (&rows)[2], const float (&factors)[2]) {
  GLOAM_UNROLL
  for (int group = 0; group < kColumns / 8; group += 2) {
    GLOAM_UNROLL
    for (int half = 0; half < 2; ++half) {
      const float* near = &sums.values[group][2 * half];
      const float* far = &sums.values[group + 1][2 * half];
      const Vector<Pair, 2> four = trade_pairs(pack(near[0] * factors[half], near[1] * factors[half]),
                                               pack(far[0] * factors[half], far[1] * factors[half]));
      if (rows[half] != nullptr) store(rows[half] + traded_column() + group * 8, four);
    }
  }
}

}  // namespace gloam::kernels::cuda
