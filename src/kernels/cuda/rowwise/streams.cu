// A warp takes one token. Loops over its streams have constant bounds, so that their values stay in registers.
#include "kernels/cuda/kernel.h"
#include "kernels/cuda/rowwise/octets.h"

namespace gloam::kernels::cuda {
namespace {

constexpr int kBlockRows = 4;
constexpr int kStep = kWarp * kOctet;
constexpr int kExtra = kMostStreams;  // the extra row's place among the inputs

// Absent streams have a weight of 0.
struct Weights {
  float of[kMostStreams][kExtra + 1];  // [output][input]
};

GLOAM_DEVICE int64_t own_row() { return int64_t{block_index()} * kBlockRows + warp_index(); }

GLOAM_DEVICE bool has_input(const MixStreams& problem, int input) {
  return input == kExtra ? problem.has_extra : input < problem.inputs;
}

// Calls visit(output, input, its index in `problem.weights`) for each weight of a token.
template <typename Visit>
GLOAM_DEVICE void for_weights(const MixStreams& problem, int64_t row, const Visit& visit) {
  const int columns = problem.inputs + (problem.has_extra ? 1 : 0);
  GLOAM_UNROLL
  for (int output = 0; output < kMostStreams; ++output) {
    GLOAM_UNROLL
    for (int input = 0; input <= kExtra; ++input) {
      if (output >= problem.outputs || !has_input(problem, input)) continue;
      visit(output, input, (row * problem.outputs + output) * columns + smaller(input, problem.inputs));
    }
  }
}

GLOAM_DEVICE Weights load_weights(const MixStreams& problem, int64_t row) {
  Weights weights{};
  for_weights(problem, row,
              [&](int output, int input, int64_t index) { weights.of[output][input] = problem.weights[index]; });
  return weights;
}

GLOAM_DEVICE Octet load_input(const MixStreams& problem, int64_t row, int input, int column) {
  if (input == kExtra) return load_octet(problem.extra, row, column);
  return load_octet(problem.streams, row, input * problem.extent.width + column);
}

struct Forward {
  using Problem = MixStreams;
  static constexpr int kThreads = kBlockRows * kWarp;
  struct Shared {};

  static bool fits(const Problem& problem, const Card& /*card*/) {
    return problem.extent.in_octets() && problem.inputs <= kMostStreams && problem.outputs <= kMostStreams;
  }
  static int64_t blocks(const Problem& problem) { return blocks_for(problem.extent.rows, kBlockRows); }

  GLOAM_DEVICE static void run(const Problem& problem, Shared& /*shared*/) {
    const int64_t row = own_row();
    if (row >= problem.extent.rows) return;
    const Weights weights = load_weights(problem, row);
    for (int column = lane_index() * kOctet; column < problem.extent.width; column += kStep) {
      Octet sums[kMostStreams] = {};
      GLOAM_UNROLL
      for (int input = 0; input <= kExtra; ++input) {
        if (!has_input(problem, input)) continue;
        const Octet values = load_input(problem, row, input, column);
        GLOAM_UNROLL
        for (int output = 0; output < kMostStreams; ++output) {
          sums[output] = sums[output] + values * weights.of[output][input];
        }
      }
      GLOAM_UNROLL
      for (int output = 0; output < kMostStreams; ++output) {
        if (output < problem.outputs) {
          store_octet(problem.out, row, output * problem.extent.width + column, sums[output]);
        }
      }
    }
  }
};

struct Backward {
  using Problem = MixStreamsBackward;
  static constexpr int kThreads = kBlockRows * kWarp;
  struct Shared {};

  static bool fits(const Problem& problem, const Card& card) { return Forward::fits(problem.forward, card); }
  static int64_t blocks(const Problem& problem) { return Forward::blocks(problem.forward); }

  GLOAM_DEVICE static void take_octet(const Problem& problem, int64_t row, int column, const Weights& weights,
                                      Weights& to_weights) {
    const MixStreams& forward = problem.forward;
    Octet incoming[kMostStreams] = {};
    GLOAM_UNROLL
    for (int output = 0; output < kMostStreams; ++output) {
      if (output < forward.outputs) {
        incoming[output] = load_octet(forward.out, row, output * forward.extent.width + column);
      }
    }
    GLOAM_UNROLL
    for (int input = 0; input <= kExtra; ++input) {
      if (!has_input(forward, input)) continue;
      const Octet values = load_input(forward, row, input, column);
      Octet to_values{};
      GLOAM_UNROLL
      for (int output = 0; output < kMostStreams; ++output) {
        to_values = to_values + incoming[output] * weights.of[output][input];
        to_weights.of[output][input] += dot(incoming[output], values);
      }
      if (input == kExtra) {
        store_octet(problem.extra_gradient, row, column, to_values);
      } else {
        store_octet(problem.stream_gradients, row, input * forward.extent.width + column, to_values);
      }
    }
  }

  GLOAM_DEVICE static void run(const Problem& problem, Shared& /*shared*/) {
    const MixStreams& forward = problem.forward;
    const int64_t row = own_row();
    if (row >= forward.extent.rows) return;
    const Weights weights = load_weights(forward, row);
    Weights to_weights{};
    for (int column = lane_index() * kOctet; column < forward.extent.width; column += kStep) {
      take_octet(problem, row, column, weights, to_weights);
    }
    for_weights(forward, row, [&](int output, int input, int64_t index) {
      const float sum = sum_over_lanes(to_weights.of[output][input]);
      if (lane_index() == 0) problem.weight_gradients[index] = sum;
    });
  }
};

const Registration<Forward> kForward;
const Registration<Backward> kBackward;

}  // namespace
}  // namespace gloam::kernels::cuda
