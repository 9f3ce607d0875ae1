#include "plan/hardware.h"

#include "base/clock.h"
#include "kernels/cpu/threads.h"
#include "ops/matmul.h"

namespace gloam {
namespace {

constexpr double kGibibyte = 1U << 30U;

// From a data sheet's dense bfloat16 TFLOP/s, and its GB/s of memory, of the link between cards and of PCIe. The shares
// of them that can be had were measured on an H100, but for the links'.
constexpr Card card(std::string_view name, double gibibytes, double teraflops, double memory, double link,
                    double pcie) {
  constexpr double kNetwork = 40e9;  // of a 400 Gbit/s adapter for each card
  return {name,
          gibibytes * kGibibyte,
          {0.7 * teraflops * 1e12 / 2, 0.8 * memory * 1e9, 0.7 * link * 1e9, kNetwork, 0.7 * pcie * 1e9}};
}

// clang-format off
constexpr std::array kCards{
    card("h100", 79.2, 989, 3350, 450, 64),
    card("h200", 139.8, 989, 4800, 450, 64),
    card("h800", 79.2, 989, 3350, 200, 64),
    card("h20", 95, 148, 4000, 450, 64),
    card("b200", 178, 2250, 7700, 900, 64),
    card("a100", 79.2, 312, 2039, 300, 32),
    card("a100-40gb", 39.4, 312, 1555, 300, 32),
    card("l40s", 44.4, 362, 864, 32, 32),
    card("rtx4090", 23.5, 165, 1008, 32, 32),
    card("rtx3090", 23.5, 71, 936, 32, 32),
};
// clang-format on

// A thread's, as the median over a quarter of a second. On shared cores, a shorter time can be off by half either way.
double multiply_adds_per_second(at::ScalarType type) {
  constexpr int64_t kSide = 512;
  constexpr double kSeconds = 0.25;
  const Tensor square = at::ones({kSide, kSide}, type);
  std::vector<ops::Matmul> matmuls(2 * kernels::thread_count(), {{}, {{square, square}}});
  for (ops::Matmul& matmul : matmuls) matmul.out = at::empty_like(square);
  std::vector<double> seconds;
  for (const Stopwatch all; seconds.size() < 3 || all.seconds() < kSeconds;) {
    const Stopwatch clock;
    ops::run_matmuls({ops::Kernels::kFast, type}, matmuls);
    seconds.push_back(clock.seconds());
  }
  std::ranges::sort(seconds);
  return 2 * std::pow(kSide, 3) / seconds[seconds.size() / 2];
}

}  // namespace

std::span<const Card> known_cards() { return kCards; }

const Card& usual_card() { return kCards.front(); }

// Memory is sold in GiB that are called GB, and the driver or the kernel keeps a little of it.
double usable_bytes(double nominal) {
  constexpr double kUsableShare = 0.98;
  return std::fmod(nominal, 1e9) == 0 ? nominal / 1e9 * kGibibyte * kUsableShare : nominal;
}

// The other rates grow with the cores, up to those of a large server.
Rates measure_cpu(at::ScalarType type, double threads) {
  const double of_floats = threads * multiply_adds_per_second(at::kFloat);
  return {.multiply_adds = type == at::kFloat ? of_floats : threads * multiply_adds_per_second(type),
          .memory = std::min(of_floats / 7, 400e9),
          .within_machine = std::min(of_floats / 20, 20e9),
          .between_machines = std::min(of_floats / 50, 10e9),
          .host = HUGE_VAL};
}

}  // namespace gloam
