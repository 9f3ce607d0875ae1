// A thread takes one octet.
#include "kernels/cuda/kernel.h"
#include "kernels/cuda/rowwise/octets.h"

namespace gloam::kernels::cuda {
namespace {

GLOAM_DEVICE Octet ones() {
  return octet_of([](int /*index*/) { return 1.0F; });
}

GLOAM_DEVICE Octet rates_at(const Gate& problem, const Cell& cell) {
  return problem.rates != nullptr ? load_octet(problem.rates + cell.column) : ones();
}

GLOAM_DEVICE Octet values_at(const Gate& problem, const Cell& cell) {
  return problem.values.data != nullptr ? load_octet(problem.values, cell.row, cell.column) : ones();
}

GLOAM_DEVICE Octet sigmoids_at(const Gate& problem, const Cell& cell) {
  const Octet offsets = problem.offsets != nullptr ? load_octet(problem.offsets + cell.column) : Octet{};
  const Octet logits = (load_octet(problem.x, cell.row, cell.column) + offsets) * rates_at(problem, cell);
  return octet_of([&](int index) { return sigmoid(logits[index]); });
}

struct Forward {
  using Problem = Gate;
  static constexpr int kThreads = Cell::kThreads;
  struct Shared {};

  static bool fits(const Problem& problem, const Card& /*card*/) { return problem.extent.in_octets(); }
  static int64_t blocks(const Problem& problem) { return Cell::blocks(problem.extent); }

  GLOAM_DEVICE static void run(const Problem& problem, Shared& /*shared*/) {
    const Cell cell = Cell::of_thread(problem.extent);
    if (cell.row >= problem.extent.rows) return;
    store_octet(problem.out, cell.row, cell.column,
                sigmoids_at(problem, cell) * problem.factor * values_at(problem, cell));
  }
};

struct Backward {
  using Problem = GateBackward;
  static constexpr int kThreads = Cell::kThreads;
  struct Shared {};

  static bool fits(const Problem& problem, const Card& card) { return Forward::fits(problem.forward, card); }
  static int64_t blocks(const Problem& problem) { return Forward::blocks(problem.forward); }

  GLOAM_DEVICE static void run(const Problem& problem, Shared& /*shared*/) {
    const Gate& forward = problem.forward;
    const Cell cell = Cell::of_thread(forward.extent);
    if (cell.row >= forward.extent.rows) return;
    const Octet sigmoids = sigmoids_at(forward, cell);
    const Octet to_values = load_octet(forward.out, cell.row, cell.column) * sigmoids * forward.factor;
    if (forward.values.data != nullptr) store_octet(problem.value_gradients, cell.row, cell.column, to_values);
    const Octet complements = octet_of([&](int index) { return 1 - sigmoids[index]; });
    store_octet(problem.x_gradient, cell.row, cell.column,
                to_values * values_at(forward, cell) * complements * rates_at(forward, cell));
  }
};

const Registration<Forward> kForward;
const Registration<Backward> kBackward;

}  // namespace
}  // namespace gloam::kernels::cuda
