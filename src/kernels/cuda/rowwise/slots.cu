// A thread takes one octet of a token, and so moves that through memory once.
#include "kernels/cuda/kernel.h"
#include "kernels/cuda/rowwise/octets.h"

namespace gloam::kernels::cuda {
namespace {

template <typename Posed>
struct ByToken {
  using Problem = Posed;
  static constexpr int kThreads = Cell::kThreads;
  struct Shared {};

  static bool fits(const Problem& problem, const Card& /*card*/) { return problem.rows.extent.in_octets(); }
  static int64_t blocks(const Problem& problem) { return Cell::blocks(problem.rows.extent); }
};

struct Copy : ByToken<CopyToSlots> {
  GLOAM_DEVICE static void run(const Problem& problem, Shared& /*shared*/) {
    const Slots& rows = problem.rows;
    const auto [token, column] = Cell::of_thread(rows.extent);
    if (token >= rows.extent.rows) return;
    const Octet values = load_octet(rows.tokens, token, column);
    for (int64_t choice = 0; choice < rows.choices; ++choice) {
      store_octet(rows.slots, rows.of_token[token * rows.choices + choice], column, values);
    }
  }
};

struct Sum : ByToken<SumOverSlots> {
  GLOAM_DEVICE static void run(const Problem& problem, Shared& /*shared*/) {
    const Slots& rows = problem.rows;
    const auto [token, column] = Cell::of_thread(rows.extent);
    if (token >= rows.extent.rows) return;
    Octet sum{};
    for (int64_t choice = 0; choice < rows.choices; ++choice) {
      sum = sum + load_octet(rows.slots, rows.of_token[token * rows.choices + choice], column);
    }
    store_octet(rows.tokens, token, column, sum);
  }
};

const Registration<Copy> kCopy;
const Registration<Sum> kSum;

}  // namespace
}  // namespace gloam::kernels::cuda
