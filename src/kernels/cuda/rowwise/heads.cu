#include "kernels/cuda/kernel.h"
#include "kernels/cuda/rowwise/octets.h"

namespace gloam::kernels::cuda {
namespace {

struct HeadCopier {
  using Problem = CopyHeads;
  static constexpr int kThreads = Cell::kThreads;
  struct Shared {};

  static constexpr Extent extent_of(const Problem& problem) { return {problem.tokens, problem.heads * problem.width}; }
  static bool fits(const Problem& problem, const Card& /*card*/) { return problem.width % kOctet == 0; }
  static int64_t blocks(const Problem& problem) { return Cell::blocks(extent_of(problem)); }

  GLOAM_DEVICE static void run(const Problem& problem, Shared& /*shared*/) {
    const Cell cell = Cell::of_thread(extent_of(problem));
    if (cell.row >= problem.tokens) return;
    const uint32_t head = static_cast<uint32_t>(cell.column) / static_cast<uint32_t>(problem.width);
    const int64_t column = cell.column - head * problem.width;
    store(row_of(problem.to, cell.row, head) + column,
          load<Vector<Pair, 4>>(row_of(problem.from, cell.row, head) + column));
  }
};

const Registration<HeadCopier> kCopier;

}  // namespace
}  // namespace gloam::kernels::cuda
