// The host's versions of the functions of kernels/cuda/primitives.h, which describes them. The build includes this file
// ahead of each kernel's source.
#pragma once

#include <algorithm>
#include <bit>
#include <type_traits>

#include "emulator/copies.h"
#include "emulator/grid.h"
#include "kernels/cuda/primitives.h"

namespace gloam::kernels::cuda {

using emulator::Site;

template <typename Kernel>
void start(const typename Kernel::Problem& problem, int64_t blocks, void* /*stream*/) {
  using Shared = Kernel::Shared;
  static_assert(std::is_trivially_copyable_v<typename Kernel::Problem> && alignof(Shared) <= 1024);
  emulator::run({blocks, Kernel::kThreads, sizeof(Shared),
                 [&](void* shared) { Kernel::run(problem, *static_cast<Shared*>(shared)); }});
}

template <typename Shared>
Shared& with_held_address(Shared& shared) {
  return shared;
}

int thread_index();
int block_index();

void sync_block(Site site = Site::here());
void sync_warp(Site site = Site::here());
void sync_barrier(int number, int threads, Site site = Site::here());
void arrive_at_barrier(int number, int threads, Site site = Site::here());

uint32_t shuffle_bits(uint32_t bits, int from_lane, Site site);

template <typename Value>
Value shuffle(Value value, int from_lane, Site site = Site::here()) {
  return std::bit_cast<Value>(shuffle_bits(std::bit_cast<uint32_t>(value), from_lane, site));
}
template <typename Value>
Value shuffle_xor(Value value, int lane_mask, Site site = Site::here()) {
  return shuffle(value, thread_index() ^ lane_mask, site);
}
uint32_t ballot(bool vote, Site site = Site::here());

inline int atomic_add(int* target, int value) {
  const int before = *target;
  *target += value;
  return before;
}

void start_copy(void* to, const void* from, const emulator::CopiedBytes& bytes, Site site);

// The source is read here, in the kernel's own code, where a sanitizer sees it.
inline void copy_async(void* to, const void* from, bool present = true, Site site = Site::here()) {
  emulator::CopiedBytes bytes{};
  if (present) std::memcpy(bytes.data(), from, bytes.size());
  start_copy(to, from, bytes, site);
}
void commit_copies();
void wait_for_groups(int pending, Site site);
template <int kPending>
void wait_for_copies(Site site = Site::here()) {
  wait_for_groups(kPending, site);
}

inline void finish_copies() {}

void expect_arrivals(Arrivals& arrivals, int count, Site site = Site::here());
void arrive(Arrivals& arrivals, Site site = Site::here());
void arrive_after_copies(Arrivals& arrivals, Site site = Site::here());
void wait_for_phase(Arrivals& arrivals, int phase, Site site = Site::here());

struct MappedMatrix {
  RowsOf<const BFloat16> matrix;
  int64_t rows;
  int64_t columns;
};

inline TileMap map_tiles(const RowsOf<const BFloat16>& matrix, int64_t rows, int64_t columns) {
  const MappedMatrix mapped{matrix, rows, columns};
  TileMap map{};
  std::memcpy(map.words.data(), &mapped, sizeof mapped);
  return map;
}

void prolong_phase(Arrivals& arrivals, const void* tile, Site site);

inline void copy_tile(void* to, const TileMap& map, int row, int column, Arrivals& arrivals, Site site = Site::here()) {
  constexpr int kPiece = sizeof(emulator::CopiedBytes) / sizeof(BFloat16);
  MappedMatrix from{};
  std::memcpy(static_cast<void*>(&from), map.words.data(), sizeof from);
  for (int down = 0; down < kCopiedRows; ++down) {
    for (int across = 0; across < kCopiedColumns; across += kPiece) {
      const bool present = row + down < from.rows && column + across < from.columns;
      copy_async(static_cast<BFloat16*>(to) + (down * kCopiedColumns + (across ^ (down % 8 * kPiece))),
                 from.matrix.data + (present ? (row + down) * from.matrix.stride + column + across : 0), present, site);
    }
  }
  prolong_phase(arrivals, to, site);
}

template <int kWords>
void load_once(uint32_t (&to)[kWords], const void* from) {
  struct alignas(sizeof to) Aligned {
    std::array<uint32_t, kWords> words;
  };
  std::ranges::copy(static_cast<const Aligned*>(from)->words, to);
}

void load_matrices(Pair (&to)[4], const void* row, Site site = Site::here());
void load_matrices_transposed(Pair (&to)[4], const void* row, Site site = Site::here());
Pair transpose_matrix(Pair part, Site site = Site::here());
void multiply_add(float (&sums)[4], const Pair (&left)[4], Pair right_low, Pair right_high, Site site = Site::here());

inline float from_bits(uint32_t bits) { return std::bit_cast<float>(bits); }
inline uint32_t to_bits(float value) { return std::bit_cast<uint32_t>(value); }

inline Pair pack(float first, float second) {
  const auto rounded = [](float value) {
    const uint32_t bits = to_bits(value);
    return std::isnan(value) ? 0x7FFFU : (bits + 0x7FFFU + (bits >> 16U & 1U)) >> 16U;
  };
  return rounded(first) | rounded(second) << 16U;
}
inline void widen_float8(float (&to)[4], uint32_t codes) {
  for (float& value : to) {
    const int exponent = static_cast<int>(codes >> 3U & 15U);
    const auto mantissa = static_cast<float>((codes & 7U) + (exponent > 0 ? 8 : 0));
    value = (codes & 0x7FU) == 0x7FU ? NAN : mantissa * static_cast<float>(1U << std::max(exponent, 1)) * 0x1p-10F;
    if ((codes & 0x80U) != 0) value = -value;
    codes >>= 8U;
  }
}
inline float power_of_two(float exponent) { return exponent < -126 ? 0 : std::exp2(exponent); }
inline float reciprocal(float value) { return std::abs(value) > 0x1p126F ? 0 : 1 / value; }
inline int count_bits(uint32_t bits) { return std::popcount(bits); }

}  // namespace gloam::kernels::cuda
