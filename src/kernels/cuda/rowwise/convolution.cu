// A thread keeps the filter of one octet in registers. All but one of a token's sources were just read for the token
// before, and so come from the cache.
#include "kernels/cuda/kernel.h"
#include "kernels/cuda/rowwise/octets.h"

namespace gloam::kernels::cuda {
namespace {

struct Taps {
  Octet at[kTaps];
};

GLOAM_DEVICE Octet filter_row(const Convolution& problem, int row, const Strip& strip) {
  return load_octet(problem.filter + row * problem.extent.width + strip.column);
}

GLOAM_DEVICE Taps load_filter(const Convolution& problem, const Strip& strip) {
  Taps filter;
  GLOAM_UNROLL
  for (int tap = 0; tap < kTaps; ++tap) filter.at[tap] = filter_row(problem, tap, strip);
  return filter;
}

GLOAM_DEVICE Taps load_sources(const Convolution& problem, int64_t row, const Strip& strip) {
  Taps inputs{};
  GLOAM_UNROLL
  for (int tap = 0; tap < kTaps; ++tap) {
    if (const int64_t source = problem.sources[row * kTaps + tap]; source >= 0) {
      inputs.at[tap] = load_octet(problem.x, source, strip.column);
    }
  }
  return inputs;
}

GLOAM_DEVICE Octet add_taps(Octet sum, const Taps& inputs, const Taps& filter) {
  GLOAM_UNROLL
  for (int tap = 0; tap < kTaps; ++tap) sum = sum + inputs.at[tap] * filter.at[tap];
  return sum;
}

struct Forward {
  using Problem = Convolution;
  static constexpr int kThreads = Strip::kThreads;
  struct Shared {};

  static bool fits(const Problem& problem, const Card& /*card*/) {
    return problem.extent.in_octets() && problem.taps == kTaps;
  }
  static int64_t blocks(const Problem& problem) { return Strip::blocks(problem.extent); }

  GLOAM_DEVICE static void run(const Problem& problem, Shared& /*shared*/) {
    const Strip strip = Strip::of_thread(problem.extent);
    const Taps filter = load_filter(problem, strip);
    const Octet bias = filter_row(problem, kTaps, strip);
    GLOAM_NO_UNROLL
    for (int64_t row = strip.first_row; row < strip.end_row; ++row) {
      const Octet sum = add_taps(bias, load_sources(problem, row, strip), filter);
      store_octet(problem.out, row, strip.column, octet_of([&](int index) { return silu(sum[index]); }));
    }
  }
};

struct Backward {
  using Problem = ConvolutionBackward;
  static constexpr int kThreads = Strip::kThreads;
  struct Shared {};

  static bool fits(const Problem& problem, const Card& card) { return Forward::fits(problem.forward, card); }
  static int64_t blocks(const Problem& problem) { return Forward::blocks(problem.forward); }

  GLOAM_DEVICE static void run(const Problem& problem, Shared& /*shared*/) {
    const Convolution& forward = problem.forward;
    const Strip strip = Strip::of_thread(forward.extent);
    if (strip.empty()) return;
    const Taps filter = load_filter(forward, strip);
    const Octet bias = filter_row(forward, kTaps, strip);
    Taps to_filter{};
    Octet to_bias{};
    GLOAM_NO_UNROLL
    for (int64_t row = strip.first_row; row < strip.end_row; ++row) {
      const Octet incoming = load_octet(forward.out, row, strip.column);
      const Taps inputs = load_sources(forward, row, strip);
      const Octet sum = add_taps(bias, inputs, filter);
      const Octet to_sum = incoming * octet_of([&](int index) { return silu_slope(sum[index]); });
      store_octet(problem.sum_gradients, row, strip.column, to_sum);
      to_bias = to_bias + to_sum;
      GLOAM_UNROLL
      for (int tap = 0; tap < kTaps; ++tap) to_filter.at[tap] = to_filter.at[tap] + to_sum * inputs.at[tap];
    }
    const int64_t width = forward.extent.width;
    float* parts = problem.filter_parts + strip.index * (kTaps + 1) * width + strip.column;
    GLOAM_UNROLL
    for (int tap = 0; tap < kTaps; ++tap) store_octet(parts + tap * width, to_filter.at[tap]);
    store_octet(parts + kTaps * width, to_bias);
  }
};

struct Transposed {
  using Problem = ConvolutionTransposed;
  static constexpr int kThreads = Strip::kThreads;
  struct Shared {};

  static bool fits(const Problem& problem, const Card& card) { return Forward::fits(problem.linear, card); }
  static int64_t blocks(const Problem& problem) { return Forward::blocks(problem.linear); }

  GLOAM_DEVICE static void run(const Problem& problem, Shared& /*shared*/) {
    const Convolution& linear = problem.linear;
    const Strip strip = Strip::of_thread(linear.extent);
    const Taps filter = load_filter(linear, strip);
    GLOAM_NO_UNROLL
    for (int64_t row = strip.first_row; row < strip.end_row; ++row) {
      store_octet(linear.out, row, strip.column, add_taps({}, load_sources(linear, row, strip), filter));
    }
  }
};

const Registration<Forward> kForward;
const Registration<Backward> kBackward;
const Registration<Transposed> kTransposed;

}  // namespace
}  // namespace gloam::kernels::cuda
