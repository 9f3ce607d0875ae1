// The primitives in which a whole warp takes part.
//
// Fragments are built from 8 x 8 matrices of 16-bit values. Of such a matrix, lane l holds row l / 4, columns
// 2 * (l % 4) and the next. See "Matrix Fragments for mma.m16n8k16" and "ldmatrix" in the PTX manual.
#include "emulator/block.h"
#include "emulator/primitives.h"
#include "kernels/cuda/values.h"

namespace gloam::kernels::cuda {
namespace {

using emulator::Block;
using emulator::Lanes;

int row_of_lane(int lane) { return lane / 4; }
int column_of_lane(int lane) { return lane % 4 * 2; }

Pair pair_of(uint32_t first, uint32_t second) { return (first & 0xFFFFU) | second << 16U; }

struct Shuffle {
  uint32_t given;
  int from_lane;
  uint32_t taken = 0;

  static void execute(Lanes<Shuffle> lanes) {
    for (int lane = 0; lane < kWarp; ++lane) lanes[lane].taken = lanes[lanes[lane].from_lane & (kWarp - 1)].given;
  }
};

struct Ballot {
  bool vote;
  uint32_t votes = 0;

  static void execute(Lanes<Ballot> lanes) {
    uint32_t all = 0;
    for (int lane = 0; lane < kWarp; ++lane) all |= static_cast<uint32_t>(lanes[lane].vote) << lane;
    for (int lane = 0; lane < kWarp; ++lane) lanes[lane].votes = all;
  }
};

template <bool kTransposed>
struct LoadMatrices {
  Pair* to;
  const uint16_t* row;

  static void execute(Lanes<LoadMatrices> lanes) {
    for (int matrix = 0; matrix < 4; ++matrix) {
      const auto element = [&](int i, int j) {
        return kTransposed ? lanes[8 * matrix + j].row[i] : lanes[8 * matrix + i].row[j];
      };
      for (int lane = 0; lane < kWarp; ++lane) {
        const int i = row_of_lane(lane);
        const int j = column_of_lane(lane);
        lanes[lane].to[matrix] = pair_of(element(i, j), element(i, j + 1));
      }
    }
  }
};

template <bool kTransposed>
void load_four(Pair (&to)[4], const void* row, Site site) {
  Block::current().check_shared(row, 16, 16, site);
  Block::current().execute(LoadMatrices<kTransposed>{to, static_cast<const uint16_t*>(row)}, site);
}

struct Transpose {
  Pair given;
  Pair taken = 0;

  static void execute(Lanes<Transpose> lanes) {
    const auto element = [&](int i, int j) { return lanes[4 * i + j / 2].given >> (j % 2 * 16); };
    for (int lane = 0; lane < kWarp; ++lane) {
      const int i = row_of_lane(lane);
      const int j = column_of_lane(lane);
      lanes[lane].taken = pair_of(element(j, i), element(j + 1, i));
    }
  }
};

// The left factor's four matrices go down and then across. The right factor's two are transposed, and go down.
struct MultiplyAdd {
  float* sums;
  const Pair* left;
  Pair right[2];

  static void execute(Lanes<MultiplyAdd> lanes) {
    float a[16][16];
    float b[16][8];
    for (int lane = 0; lane < kWarp; ++lane) {
      const int i = row_of_lane(lane);
      const int j = column_of_lane(lane);
      for (int part = 0; part < 4; ++part) {
        a[i + part % 2 * 8][j + part / 2 * 8] = first_of(lanes[lane].left[part]);
        a[i + part % 2 * 8][j + part / 2 * 8 + 1] = second_of(lanes[lane].left[part]);
      }
      for (int part = 0; part < 2; ++part) {
        b[j + part * 8][i] = first_of(lanes[lane].right[part]);
        b[j + part * 8 + 1][i] = second_of(lanes[lane].right[part]);
      }
    }
    using Four = float __attribute__((vector_size(16)));
    for (int i = 0; i < 16; ++i) {
      Four product[2] = {};
      for (int k = 0; k < 16; ++k) {
        product[0] += a[i][k] * Four{b[k][0], b[k][1], b[k][2], b[k][3]};
        product[1] += a[i][k] * Four{b[k][4], b[k][5], b[k][6], b[k][7]};
      }
      for (int j = 0; j < 8; ++j) lanes[i % 8 * 4 + j / 2].sums[i / 8 * 2 + j % 2] += product[j / 4][j % 4];
    }
  }
};

}  // namespace

uint32_t shuffle_bits(uint32_t bits, int from_lane, Site site) {
  return Block::current().execute(Shuffle{bits, from_lane}, site).taken;
}

uint32_t ballot(bool vote, Site site) { return Block::current().execute(Ballot{vote}, site).votes; }

void load_matrices(Pair (&to)[4], const void* row, Site site) { load_four<false>(to, row, site); }
void load_matrices_transposed(Pair (&to)[4], const void* row, Site site) { load_four<true>(to, row, site); }

Pair transpose_matrix(Pair part, Site site) { return Block::current().execute(Transpose{part}, site).taken; }

void multiply_add(float (&sums)[4], const Pair (&left)[4], Pair right_low, Pair right_high, Site site) {
  Block::current().execute(MultiplyAdd{sums, left, {right_low, right_high}}, site);
}

}  // namespace gloam::kernels::cuda
