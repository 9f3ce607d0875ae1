// Tiles of 16 x 16 values in the registers of a warp, and chunks of rows in shared memory that they are read from.
// Matrices are indexed by tiles here.
#pragma once

#include "kernels/cuda/kda/problems.h"
#include "kernels/cuda/values.h"

namespace gloam::kernels::cuda::kda {

inline constexpr int kTile = 16;
inline constexpr int kSlots = 8;  // the values of a tile that one lane holds
inline constexpr int kTokenTiles = kChunkTokens / kTile;
inline constexpr int kKeyTiles = kKeyWidth / kTile;

GLOAM_DEVICE int row_of_slot(int slot) { return lane_index() / 4 + slot / 2 % 2 * 8; }
GLOAM_DEVICE int column_of_slot(int slot) { return slot / 4 * 8 + lane_index() % 4 * 2 + slot % 2; }

// The sums of two neighbouring tensor-core matmuls.
struct Tile {
  float halves[2][4];

  GLOAM_DEVICE float& operator[](int slot) { return halves[slot / 4][slot % 4]; }
  GLOAM_DEVICE float operator[](int slot) const { return halves[slot / 4][slot % 4]; }
};

// A tile in bfloat16, as the left operand of a matmul. Pair p has the slots 2p and 2p + 1.
struct alignas(16) Left {
  Pair pairs[4];
};

struct Right {
  Pair pairs[4];
};

// The tile with value_of(slot) in each slot. Values that it repeats share a register.
template <typename ValueOf>
GLOAM_DEVICE Tile tile_of(const ValueOf& value_of) {
  Tile tile;
  GLOAM_UNROLL
  for (int slot = 0; slot < kSlots; ++slot) tile[slot] = value_of(slot);
  return tile;
}

GLOAM_DEVICE Tile filled(float value) {
  return tile_of([&](int) { return value; });
}
GLOAM_DEVICE Tile operator+(const Tile& one, const Tile& other) {
  return tile_of([&](int slot) { return one[slot] + other[slot]; });
}
GLOAM_DEVICE Tile operator-(const Tile& one, const Tile& other) {
  return tile_of([&](int slot) { return one[slot] - other[slot]; });
}
GLOAM_DEVICE Tile operator-(const Tile& tile) {
  return tile_of([&](int slot) { return -tile[slot]; });
}
// Element by element.
GLOAM_DEVICE Tile operator*(const Tile& one, const Tile& other) {
  return tile_of([&](int slot) { return one[slot] * other[slot]; });
}

// A part of a vector, repeated in every row or in every column.
GLOAM_DEVICE Tile by_column(const float* vector, int tile) {
  return tile_of([&](int slot) { return vector[tile * kTile + column_of_slot(slot)]; });
}
GLOAM_DEVICE Tile by_row(const float* vector, int tile) {
  return tile_of([&](int slot) { return vector[tile * kTile + row_of_slot(slot)]; });
}

GLOAM_DEVICE Left rounded(const Tile& tile) {
  return {{pack(tile[0], tile[1]), pack(tile[2], tile[3]), pack(tile[4], tile[5]), pack(tile[6], tile[7])}};
}
GLOAM_DEVICE Tile widened(const Left& tile) {
  return tile_of(
      [&](int slot) { return slot % 2 == 0 ? first_of(tile.pairs[slot / 2]) : second_of(tile.pairs[slot / 2]); });
}

GLOAM_DEVICE Right as_right(const Left& tile) {
  return {{transpose_matrix(tile.pairs[0]), transpose_matrix(tile.pairs[1]), transpose_matrix(tile.pairs[2]),
           transpose_matrix(tile.pairs[3])}};
}
GLOAM_DEVICE Right as_transposed_right(const Left& tile) {
  return {{tile.pairs[0], tile.pairs[2], tile.pairs[1], tile.pairs[3]}};
}
GLOAM_DEVICE Left transposed(const Left& tile) {
  const Right turned = as_right(tile);
  return {{turned.pairs[0], turned.pairs[2], turned.pairs[1], turned.pairs[3]}};
}

GLOAM_DEVICE void add_product(Tile& sums, const Left& left, const Right& right) {
  multiply_add(sums.halves[0], left.pairs, right.pairs[0], right.pairs[1]);
  multiply_add(sums.halves[1], left.pairs, right.pairs[2], right.pairs[3]);
}
GLOAM_DEVICE Tile product(const Left& left, const Right& right) {
  Tile sums{};
  add_product(sums, left, right);
  return sums;
}

// The rows of one head that belong to a chunk, in global memory. Those past its end read as zeros and are not written.
template <typename Value>
struct ChunkRows {
  Value* data;
  int stride;
  int tokens;

  GLOAM_DEVICE Value* operator[](int row) const { return data + static_cast<uint32_t>(row * stride); }
};

template <typename Value>
GLOAM_DEVICE ChunkRows<Value> rows_of(const HeadsOf<Value>& heads, const Chunk& chunk, int head, int first_column = 0) {
  return {row_of(heads, chunk.first_row, head) + first_column, static_cast<int>(heads.token_stride),
          static_cast<int>(chunk.tokens)};
}

// These three take a tile from the first columns.

GLOAM_DEVICE Tile load_tile(const ChunkRows<float>& from, int row_tile) {
  Tile tile{};
  GLOAM_UNROLL
  for (int slot = 0; slot < kSlots; slot += 2) {
    if (const int row = row_tile * kTile + row_of_slot(slot); row < from.tokens) {
      const auto two = load<Vector<float, 2>>(from[row] + column_of_slot(slot));
      tile[slot] = two.values[0];
      tile[slot + 1] = two.values[1];
    }
  }
  return tile;
}

GLOAM_DEVICE void store_tile(const ChunkRows<float>& to, int row_tile, const Tile& tile) {
  GLOAM_UNROLL
  for (int slot = 0; slot < kSlots; slot += 2) {
    if (const int row = row_tile * kTile + row_of_slot(slot); row < to.tokens) {
      store(to[row] + column_of_slot(slot), Vector<float, 2>{{tile[slot], tile[slot + 1]}});
    }
  }
}

// Neighbouring lanes swap a pair, so that each store fills whole sectors of 32 bytes.
GLOAM_DEVICE void store_tile(const ChunkRows<BFloat16>& to, int row_tile, const Left& tile) {
  const bool odd = lane_index() % 2 == 1;
  const int column = odd ? column_of_slot(4) - 2 : column_of_slot(0);
  GLOAM_UNROLL
  for (int half = 0; half < 2; ++half) {
    const Pair low = tile.pairs[half];
    const Pair high = tile.pairs[half + 2];
    const Pair received = shuffle_xor(odd ? low : high, 1);
    if (const int row = row_tile * kTile + row_of_slot(2 * half); row < to.tokens) {
      store(to[row] + column, Vector<Pair, 2>{{odd ? received : low, odd ? high : received}});
    }
  }
}

// A chunk's rows in shared memory. The padding puts any eight neighbouring rows on different banks.
template <int kWidth>
struct alignas(16) SharedRows {
  static constexpr int kPiece = 8;  // values in 16 bytes

  BFloat16 values[kChunkTokens][kWidth + kPiece];

  // All threads of the block start to copy.
  template <int kThreads>
  GLOAM_DEVICE void request(const ChunkRows<BFloat16>& from) {
    constexpr int kPieces = kWidth / kPiece;
    constexpr int kRowsAtOnce = kThreads / kPieces;
    static_assert(kThreads % kPieces == 0 && kChunkTokens % kRowsAtOnce == 0);
    const int column = thread_index() % kPieces * kPiece;
    GLOAM_UNROLL
    for (int first = 0; first < kChunkTokens; first += kRowsAtOnce) {
      const int row = first + thread_index() / kPieces;
      const bool present = row < from.tokens;
      copy_async(&values[row][column], from[present ? row : 0] + column, present);
    }
  }

  GLOAM_DEVICE void write(int row, int column, const Left& tile) {
    GLOAM_UNROLL
    for (int slot = 0; slot < kSlots; slot += 2) {
      store(&values[row * kTile + row_of_slot(slot)][column * kTile + column_of_slot(slot)], tile.pairs[slot / 2]);
    }
  }

  GLOAM_DEVICE Left left(int row, int column) const {
    Left tile;
    load_matrices(tile.pairs, quarters_downward(row, column));
    return tile;
  }
  GLOAM_DEVICE Right right(int row, int column) const {
    Right tile;
    load_matrices_transposed(tile.pairs, quarters_downward(row, column));
    return tile;
  }

  // These read the same tile as the two above, and transpose it.
  GLOAM_DEVICE Left transposed_left(int row, int column) const {
    Left tile;
    load_matrices_transposed(tile.pairs, quarters_across(row, column));
    return tile;
  }
  GLOAM_DEVICE Right transposed_right(int row, int column) const {
    Right tile;
    load_matrices(tile.pairs, quarters_across(row, column));
    return tile;
  }

  // The row that this lane names, when the second quarter of a tile is below the first, and when it is beside it.
  GLOAM_DEVICE const BFloat16* quarters_downward(int row, int column) const {
    return &values[row * kTile + lane_index() % 16][column * kTile + lane_index() / 16 * 8];
  }
  GLOAM_DEVICE const BFloat16* quarters_across(int row, int column) const {
    return &values[row * kTile + lane_index() / 16 * 8 + lane_index() % 8][column * kTile + lane_index() / 8 % 2 * 8];
  }
};

// A snapshot holds the tiles of a transposed state as they lie in registers. This is where the lane's part of one is.
GLOAM_DEVICE int64_t snapshot_offset(const Sizes& sizes, int64_t chunk, int head, int value_tile, int key_tile) {
  const int within = ((value_tile * kKeyTiles + key_tile) * kWarp + lane_index()) * kSlots;
  return (chunk * sizes.heads + head) * sizes.value_width * kKeyWidth + within;
}

}  // namespace gloam::kernels::cuda::kda
