// A warp takes one row.
#include "kernels/cuda/kernel.h"
#include "kernels/cuda/rowwise/octets.h"

namespace gloam::kernels::cuda {
namespace {

constexpr int kBlockRows = 4;
constexpr int kStep = kWarp * kOctet;

GLOAM_DEVICE int64_t own_row() { return int64_t{block_index()} * kBlockRows + warp_index(); }
GLOAM_DEVICE float factor_of(const SwiGlu& problem, int64_t row) {
  return problem.factors != nullptr ? problem.factors[row] : 1;
}

// Both pass on a NaN.
GLOAM_DEVICE float capped(float value, float limit) { return smaller(value, limit); }
GLOAM_DEVICE float clamped(float value, float limit) { return -capped(-capped(value, limit), limit); }

struct Forward {
  using Problem = SwiGlu;
  static constexpr int kThreads = kBlockRows * kWarp;
  struct Shared {};

  static bool fits(const Problem& problem, const Card& /*card*/) { return problem.extent.in_octets(); }
  static int64_t blocks(const Problem& problem) { return blocks_for(problem.extent.rows, kBlockRows); }

  GLOAM_DEVICE static void run(const Problem& problem, Shared& /*shared*/) {
    const int64_t row = own_row();
    if (row >= problem.extent.rows) return;
    const float factor = factor_of(problem, row);
    for (int column = lane_index() * kOctet; column < problem.extent.width; column += kStep) {
      const Octet gate = load_octet(problem.gate, row, column);
      const Octet up = load_octet(problem.up, row, column);
      store_octet(problem.out, row, column, octet_of([&](int index) {
                    return silu(capped(gate[index], problem.limit)) * clamped(up[index], problem.limit) * factor;
                  }));
    }
  }
};

struct Backward {
  using Problem = SwiGluBackward;
  static constexpr int kThreads = kBlockRows * kWarp;
  struct Shared {};

  static bool fits(const Problem& problem, const Card& card) { return Forward::fits(problem.forward, card); }
  static int64_t blocks(const Problem& problem) { return Forward::blocks(problem.forward); }

  GLOAM_DEVICE static void run(const Problem& problem, Shared& /*shared*/) {
    const SwiGlu& forward = problem.forward;
    const int64_t row = own_row();
    if (row >= forward.extent.rows) return;
    const float factor = factor_of(forward, row);
    float to_factor = 0;
    for (int column = lane_index() * kOctet; column < forward.extent.width; column += kStep) {
      const Octet gate = load_octet(forward.gate, row, column);
      const Octet up = load_octet(forward.up, row, column);
      const Octet incoming = load_octet(forward.out, row, column);
      Octet to_gate;
      Octet to_up;
      GLOAM_UNROLL
      for (int index = 0; index < kOctet; ++index) {
        const float inner = capped(gate[index], forward.limit);
        const float linear = clamped(up[index], forward.limit);
        to_gate[index] = gate[index] > forward.limit ? 0 : incoming[index] * factor * linear * silu_slope(inner);
        to_up[index] = fabsf(up[index]) > forward.limit ? 0 : incoming[index] * factor * silu(inner);
        to_factor += incoming[index] * silu(inner) * linear;
      }
      store_octet(problem.gate_gradient, row, column, to_gate);
      store_octet(problem.up_gradient, row, column, to_up);
    }
    if (problem.factor_gradients == nullptr) return;
    to_factor = sum_over_lanes(to_factor);
    if (lane_index() == 0) problem.factor_gradients[row] = to_factor;
  }
};

const Registration<Forward> kForward;
const Registration<Backward> kBackward;

}  // namespace
}  // namespace gloam::kernels::cuda
