// What the three kernels share. A block has two warpgroups that multiply, and a third that copies rows for them.
#pragma once

#include "kernels/cuda/flash_attention/problems.h"
#include "kernels/cuda/kernel.h"
#include "kernels/cuda/ring.h"
#include "kernels/cuda/softmax.h"

namespace gloam::kernels::cuda::flash {

inline constexpr int kBlockThreads = 3 * kWarpgroup;
inline constexpr int kCopier = 2;
inline constexpr int kCopierRegisters = 40;
inline constexpr int kMultiplierRegisters = 232;
inline constexpr int kOwnRows = 64;  // of a warpgroup that multiplies

template <int kRows, int kWidth>
struct Rows {
  Tile<kRows> tiles[kWidth / kTileColumns];

  // One warpgroup starts to copy `count` rows of one head, each `kColumns` wide. Zeros follow them.
  template <int kColumns = kWidth>
  GLOAM_DEVICE void copy(const HeadsOf<const BFloat16>& from, int first_row, int count, int head) {
    constexpr int kRowsAtOnce = kWarpgroup / kTilePieces;
    const int piece = thread_index() % kTilePieces;
    const BFloat16* first = row_of(from, first_row, head) + piece * kPieceColumns;
    GLOAM_NO_UNROLL
    for (int row = thread_in_warpgroup() / kTilePieces; row < kRows; row += kRowsAtOnce) {
      const BFloat16* source = first + (row < count ? row : 0) * from.token_stride;
      GLOAM_UNROLL
      for (int tile = 0; tile < kColumns / kTileColumns; ++tile) {
        copy_async(tiles[tile].piece(row, piece), source + tile * kTileColumns, row < count);
      }
    }
  }
};

// The keys that stream past a block's queries in one round. The sums of a wide head leave registers for fewer.
constexpr int round_keys(int key_width) { return key_width > 128 ? 64 : 128; }

template <int kKeyWidth, int kValueWidth>
bool has_widths(const Inputs& inputs, const Card& card) {
  static_assert(has_kernels(kKeyWidth, kValueWidth));
  return card.capability == 90 && inputs.key_width == kKeyWidth && inputs.value_width == kValueWidth;
}

template <template <int, int> typename Kernel>
struct RegistrationOfAllWidths {
  Registration<Kernel<64, 64>> narrow;
  Registration<Kernel<128, 128>> usual;
  Registration<Kernel<192, 128>> of_deepseek;
  Registration<Kernel<256, 256>> wide;
};

template <typename Part>
struct Place {
  Part part;
  int head;
};

// A few heads go through all parts before the next ones begin, so that blocks find each other's rows in L2.
template <typename Part>
GLOAM_DEVICE Place<Part> place_of_block(const Parts<Part>& parts, int heads) {
  constexpr int kHeadsTogether = 4;
  const int first_head = block_index() / (kHeadsTogether * parts.count) * kHeadsTogether;
  const int together = smaller(kHeadsTogether, heads - first_head);
  const int index = block_index() - first_head * parts.count;
  return {parts.list[index / together], first_head + index % together};
}

// Starts sums[i, j] = the product of row i of `left` with row j of `right`, over their first `kDepth` columns.
template <int kDepth, int kRows, int kLeftWidth, int kRightWidth>
GLOAM_DEVICE void start_products(Sums<kRows>& sums, const Rows<kOwnRows, kLeftWidth>& left,
                                 const Rows<kRows, kRightWidth>& right) {
  begin_matmuls(sums);
  GLOAM_UNROLL
  for (int step = 0; step < kDepth / kStep; ++step) {
    multiply_by_rows(sums, ColumnsOf{left.tiles, step}, right.tiles, step);
  }
  end_matmuls();
}

// Sums in bfloat16, as the left operand of the next matmul.
template <int kColumns>
struct Weights {
  Fragment steps[kColumns / kStep];
};

template <int kColumns>
GLOAM_DEVICE Weights<kColumns> rounded(const Sums<kColumns>& sums) {
  Weights<kColumns> weights;
  GLOAM_UNROLL
  for (int index = 0; index < kColumns / 4; ++index) {
    const float* pair = &sums.values[index / 2][index % 2 * 2];
    weights.steps[index / 4].pairs[index % 4] = pack(pair[0], pair[1]);
  }
  return weights;
}

// Starts sums += weights x the first columns of `rows`.
template <int kColumns, int kRows, int kWidth>
GLOAM_DEVICE void start_weighted_sum(Sums<kColumns>& sums, const Weights<kRows>& weights,
                                     const Rows<kRows, kWidth>& rows) {
  begin_matmuls(sums);
  GLOAM_UNROLL
  for (int step = 0; step < kRows / kStep; ++step) add_weighted_rows(sums, weights.steps[step], rows.tiles, step);
  end_matmuls();
}

// The rows that a thread has of its warpgroup's sums, as rows of one head in global memory.
struct OwnRows {
  int first_row;  // of the warpgroup
  int count;
  int head;

  GLOAM_DEVICE bool has(int half) const { return upper_row() + 8 * half < count; }
  GLOAM_DEVICE int row(int half) const { return first_row + upper_row() + 8 * half; }

  template <typename Value>
  GLOAM_DEVICE Value* in(const HeadsOf<Value>& all, int half) const {
    return has(half) ? row_of(all, row(half), head) : nullptr;
  }

  template <int kColumns>
  GLOAM_DEVICE void store(const HeadsOf<BFloat16>& to, const Sums<kColumns>& sums, const float (&factors)[2]) const {
    store_sums(sums, {in(to, 0), in(to, 1)}, factors);
  }
};

// The queries of a block, of which each warpgroup has kOwnRows, and the rounds in which they meet their keys.
template <int kKeys>
struct QueryBlock : Place<Queries> {
  GLOAM_DEVICE int reach() const { return part.position + part.count; }
  GLOAM_DEVICE int rounds() const { return (reach() + kKeys - 1) / kKeys; }

  GLOAM_DEVICE OwnRows rows_of(int warpgroup) const {
    return {part.first_row + warpgroup * kOwnRows, part.count - warpgroup * kOwnRows, head};
  }

  template <int kWidth>
  GLOAM_DEVICE void copy_queries(Rows<kOwnRows, kWidth> (&to)[2], const HeadsOf<const BFloat16>& from) const {
    GLOAM_NO_UNROLL
    for (int warpgroup = 0; warpgroup < 2; ++warpgroup) {
      const OwnRows own = rows_of(warpgroup);
      to[warpgroup].copy(from, own.count > 0 ? own.first_row : part.first_row, own.count, head);
    }
  }

  // Fills one turn of a ring with a round's keys or values.
  template <int kColumns, typename Ring>
  GLOAM_DEVICE void copy_round(Ring& ring, int turn, const Inputs& inputs, const HeadsOf<const BFloat16>& from) const {
    const int position = turn / 2 * kKeys;
    ring.claim(turn).template copy<kColumns>(from, part.first_key + position, reach() - position,
                                             head / (inputs.heads / inputs.key_heads));
    ring.end_copies(turn);
  }

  GLOAM_DEVICE void hide_later_keys(Sums<kKeys>& scores, int warpgroup, int round) const {
    const int last_seen = part.position + warpgroup * kOwnRows - round * kKeys;  // by the warpgroup's first query
    if (last_seen >= kKeys - 1) return;
    hide_scores(scores, [&](int half, int key) { return key > last_seen + upper_row() + 8 * half; });
  }
};

}  // namespace gloam::kernels::cuda::flash
