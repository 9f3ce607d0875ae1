// The emulator on small kernels, right and wrong.
#include <gtest/gtest.h>

#include <numeric>

#include "emulator/primitives.h"
#include "kernels/cuda/values.h"

namespace gloam::kernels::cuda {
namespace {

constexpr int kSeeds = 16;

struct Memory {
  alignas(16) BFloat16 left[16][16];
  alignas(16) BFloat16 right[16][16];
  alignas(16) int values[128];
  Arrivals arrivals;
};

using Body = std::function<void(Memory&)>;

template <int kWarps>
struct Calling {
  using Problem = const Body*;
  using Shared = Memory;
  static constexpr int kThreads = kWarps * kWarp;
  static void run(const Problem& body, Shared& shared) { (*body)(shared); }
};

template <int kWarps>
void run(const Body& body) {
  start<Calling<kWarps>>(&body, 1, nullptr);
}

template <int kWarps>
std::string fault_of(const Body& body) {
  try {
    run<kWarps>(body);
  } catch (const emulator::Fault& fault) {
    return fault.what();
  }
  return "no fault";
}

#define EXPECT_FAULT(fault, words) EXPECT_PRED_FORMAT2(testing::IsSubstring, words, fault)

// `is_right` must hold for every seed, and must fail for some seed once any one of its barriers is dropped.
void expect_needs_barriers(size_t count, const std::function<bool()>& is_right) {
  const auto always_right = [&](emulator::Settings settings) {
    bool right = true;
    for (; right && settings.seed < kSeeds; ++settings.seed) {
      emulator::settings() = settings;
      try {
        right = is_right();
      } catch (const emulator::Fault&) {
        right = false;
      }
    }
    emulator::settings() = {};
    return right;
  };
  std::set<Site> barriers;
  EXPECT_TRUE(always_right({0, std::nullopt, &barriers}));
  EXPECT_EQ(barriers.size(), count);
  for (const Site site : barriers) EXPECT_FALSE(always_right({0, site, nullptr})) << site.text();
}

float left_value(int row, int column) { return static_cast<float>((row * 7 + column * 3) % 23 - 11); }
float right_value(int row, int column) { return static_cast<float>((row * 5 + column * column) % 19 - 9); }

void fill_factors(Memory& shared) {
  for (int element = lane_index(); element < 256; element += kWarp) {
    shared.left[element / 16][element % 16] = narrow(left_value(element / 16, element % 16));
    shared.right[element / 16][element % 16] = narrow(right_value(element / 16, element % 16));
  }
  sync_warp();
}

TEST(Emulator, MultipliesWhatItLoadsAsMatrices) {
  run<1>([](Memory& shared) {
    fill_factors(shared);
    const int lane = lane_index();
    Pair left[4];
    Pair right[4];
    load_matrices(left, &shared.left[lane % 16][lane / 16 * 8]);
    load_matrices_transposed(right, &shared.right[lane % 16][lane / 16 * 8]);
    EXPECT_EQ(second_of(left[2]), left_value(lane / 4, 8 + lane % 4 * 2 + 1));
    EXPECT_EQ(second_of(transpose_matrix(left[0])), left_value(lane % 4 * 2 + 1, lane / 4));
    float sums[4] = {1, 1, 1, 1};
    multiply_add(sums, left, right[2], right[3]);
    for (int part = 0; part < 4; ++part) {
      float expected = 1;
      for (int k = 0; k < 16; ++k) {
        expected += left_value(lane / 4 + part / 2 * 8, k) * right_value(k, 8 + lane % 4 * 2 + part % 2);
      }
      EXPECT_EQ(sums[part], expected);
    }
  });
}

TEST(Emulator, ExchangesWithinEachWarp) {
  run<2>([](Memory& /*shared*/) {
    EXPECT_EQ(shuffle(thread_index(), 3), warp_index() * kWarp + 3);
    EXPECT_EQ(shuffle_xor(thread_index(), 5), thread_index() ^ 5);
    EXPECT_EQ(ballot(lane_index() <= warp_index()), warp_index() == 0 ? 1U : 3U);
  });
}

TEST(Emulator, RoundsTiesToEven) { EXPECT_EQ(pack(1 + 0x1p-8F, 1 + 0x3p-8F), 0x3F823F80U); }

TEST(Emulator, PoisonsSharedMemory) {
  run<1>([](Memory& shared) {
    EXPECT_TRUE(std::isnan(widen(shared.left[1][lane_index() % 16])));
    EXPECT_TRUE(std::isnan(from_bits(shared.values[lane_index()])));
  });
}

TEST(Emulator, NeedsTheBarriersAroundAnExchange) {
  expect_needs_barriers(2, [] {
    bool right = true;
    run<2>([&](Memory& shared) {
      const int thread = thread_index();
      shared.values[thread] = thread;
      sync_block();
      right &= shared.values[thread ^ kWarp] == (thread ^ kWarp);
      sync_barrier(1, 2 * kWarp);
      shared.values[thread] = -thread;
      sync_warp();
      right &= shared.values[thread ^ 1] == -(thread ^ 1);
    });
    return right;
  });
}

TEST(Emulator, LetsLanesRunAheadOfEachOther) {
  bool right = true;
  run<1>([&](Memory& shared) {
    shared.values[lane_index()] = 1;
    right &= shared.values[lane_index() ^ 1] == 1;
  });
  EXPECT_FALSE(right);
}

TEST(Emulator, LandsOnlyTheGroupsThatWereWaitedFor) {
  alignas(16) const int source[8] = {1, 2, 3, 4, 5, 6, 7, 8};
  int early_arrivals = 0;
  for (uint64_t seed = 0; seed < kSeeds; ++seed) {
    emulator::settings().seed = seed;
    run<1>([&](Memory& shared) {
      if (thread_index() != 0) return;
      copy_async(&shared.values[0], &source[0]);
      copy_async(&shared.values[8], nullptr, false);
      commit_copies();
      copy_async(&shared.values[4], &source[4]);
      commit_copies();
      wait_for_copies<1>();
      EXPECT_EQ(shared.values[3], 4);
      EXPECT_EQ(shared.values[8], 0);
      early_arrivals += static_cast<int>(shared.values[4] == 5);
    });
  }
  EXPECT_LT(early_arrivals, kSeeds / 2);
}

TEST(Emulator, NeedsTheWaitsOfAProducerAndAConsumer) {
  alignas(16) int source[3][128];
  for (int round = 0; round < 3; ++round) std::iota(source[round], source[round] + 128, round * 128);
  expect_needs_barriers(3, [&] {
    bool right = true;
    run<2>([&](Memory& shared) {
      if (thread_index() == 0) expect_arrivals(shared.arrivals, kWarp);
      sync_block();
      const int first = 4 * lane_index();
      for (int round = 0; round < 3; ++round) {
        if (warp_index() == 0) {
          copy_async(&shared.values[first], &source[round][first]);
          arrive_after_copies(shared.arrivals);
          sync_barrier(1, 2 * kWarp);
        } else {
          wait_for_phase(shared.arrivals, round);
          right &= shared.values[127 - first] == source[round][127 - first];
          arrive_at_barrier(1, 2 * kWarp);
        }
      }
    });
    return right;
  });
}

TEST(Emulator, ReportsWhatWouldHang) {
  EXPECT_FAULT(fault_of<2>([](Memory&) { sync_barrier(1 + warp_index(), 2 * kWarp); }), "deadlock");
  EXPECT_FAULT(fault_of<1>([](Memory&) {
                 if (lane_index() > 0) ballot(true);
               }),
               "1 of its lanes have ended");
  EXPECT_FAULT(fault_of<2>([](Memory&) { sync_block({"kernel.cu", warp_index()}); }), "mismatched barriers");
  EXPECT_FAULT(fault_of<1>([](Memory&) { ballot(true, {"kernel.cu", lane_index() % 2}); }), "diverged");
}

TEST(Emulator, ReportsBadAddresses) {
  alignas(16) static int global[8];
  EXPECT_FAULT(fault_of<1>([](Memory& shared) { copy_async(&shared.values[1], global); }), "not aligned");
  EXPECT_FAULT(fault_of<1>([](Memory& shared) { copy_async(shared.values, &global[1]); }), "not aligned");
  EXPECT_FAULT(fault_of<1>([](Memory&) { copy_async(global, &global[4]); }), "outside of shared memory");
}

}  // namespace
}  // namespace gloam::kernels::cuda
