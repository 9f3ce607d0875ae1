// A thread takes one octet of the output.
#include "kernels/cuda/kernel.h"
#include "kernels/cuda/octets.h"

namespace gloam::kernels::cuda {
namespace {

struct Sum {
  using Problem = SumRows;
  static constexpr int kThreads = 256;
  struct Shared {};

  static bool fits(const Problem& problem, const Card& /*card*/) { return problem.extent.in_octets(); }
  static int64_t blocks(const Problem& problem) {
    return blocks_for(problem.extent.rows * problem.extent.width / kOctet, kThreads);
  }

  GLOAM_DEVICE static void run(const Problem& problem, Shared& /*shared*/) {
    const int64_t element = (int64_t{block_index()} * kThreads + thread_index()) * kOctet;
    const int64_t row = element / problem.extent.width;
    const int64_t column = element - row * problem.extent.width;
    if (row >= problem.extent.rows) return;
    Octet sum{};
    for (int64_t term = 0; term < problem.terms; ++term) {
      sum = sum + load_octet(problem.x, problem.sources[row * problem.terms + term], column);
    }
    store_octet(problem.out, row, column, sum);
  }
};

const Registration<Sum> kSum;

}  // namespace
}  // namespace gloam::kernels::cuda
