// A thread takes one token, and keeps its matrix in registers. Absent streams are zeros, which no sum notices.
#include "kernels/cuda/kernel.h"
#include "kernels/cuda/rowwise/octets.h"

namespace gloam::kernels::cuda {
namespace {

constexpr int kBlockTokens = 64;

struct Square {
  float of[kMostStreams][kMostStreams];
};

GLOAM_DEVICE int64_t own_token() { return int64_t{block_index()} * kBlockTokens + thread_index(); }

// Calls visit(row, column, its index in an array of matrices) for each element of this thread's matrix.
template <typename Visit>
GLOAM_DEVICE void for_elements(const Sinkhorn& problem, const Visit& visit) {
  GLOAM_UNROLL
  for (int row = 0; row < kMostStreams; ++row) {
    GLOAM_UNROLL
    for (int column = 0; column < kMostStreams; ++column) {
      if (row >= problem.streams || column >= problem.streams) continue;
      visit(row, column, (row * problem.streams + column) * problem.tokens + own_token());
    }
  }
}

GLOAM_DEVICE Square load_square(const Sinkhorn& problem, const float* from) {
  Square square{};
  for_elements(problem, [&](int row, int column, int64_t index) { square.of[row][column] = from[index]; });
  return square;
}

GLOAM_DEVICE void store_square(const Sinkhorn& problem, float* to, const Square& square) {
  for_elements(problem, [&](int row, int column, int64_t index) { to[index] = square.of[row][column]; });
}

// A line is what one sum of a normalisation runs along: a column in an even one, and a row in an odd one.
template <bool kOdd>
GLOAM_DEVICE float& on_line(Square& square, int line, int place) {
  return kOdd ? square.of[line][place] : square.of[place][line];
}

GLOAM_DEVICE float& divisor_of(const Sinkhorn& problem, int normalisation, int line) {
  return problem.divisors[(normalisation * problem.streams + line) * problem.tokens + own_token()];
}

struct Forward {
  using Problem = Sinkhorn;
  static constexpr int kThreads = kBlockTokens;
  struct Shared {};

  static bool fits(const Problem& problem, const Card& /*card*/) { return problem.streams <= kMostStreams; }
  static int64_t blocks(const Problem& problem) { return blocks_for(problem.tokens, kBlockTokens); }

  template <bool kOdd>
  GLOAM_DEVICE static void normalise(const Problem& problem, int normalisation, Square& matrix) {
    GLOAM_UNROLL
    for (int line = 0; line < kMostStreams; ++line) {
      if (line >= problem.streams) continue;
      float sum = 0;
      GLOAM_UNROLL
      for (int place = 0; place < kMostStreams; ++place) sum += on_line<kOdd>(matrix, line, place);
      const float divisor = divisor_of(problem, normalisation, line) = sum + problem.epsilon;
      GLOAM_UNROLL
      for (int place = 0; place < kMostStreams; ++place) on_line<kOdd>(matrix, line, place) /= divisor;
    }
  }

  GLOAM_DEVICE static void run(const Problem& problem, Shared& /*shared*/) {
    if (own_token() >= problem.tokens) return;
    Square matrix = load_square(problem, problem.matrices);
    for (int index = 0; index < problem.normalisations; ++index) {
      index % 2 == 1 ? normalise<true>(problem, index, matrix) : normalise<false>(problem, index, matrix);
    }
    store_square(problem, problem.out, matrix);
  }
};

// It retraces the forward pass, and gets each earlier matrix by multiplying with the divisors.
struct Backward {
  using Problem = SinkhornBackward;
  static constexpr int kThreads = kBlockTokens;
  struct Shared {};

  static bool fits(const Problem& problem, const Card& card) { return Forward::fits(problem.forward, card); }
  static int64_t blocks(const Problem& problem) { return Forward::blocks(problem.forward); }

  template <bool kOdd>
  GLOAM_DEVICE static void undo(const Sinkhorn& problem, int normalisation, Square& matrix, Square& gradient) {
    GLOAM_UNROLL
    for (int line = 0; line < kMostStreams; ++line) {
      if (line >= problem.streams) continue;
      const float divisor = divisor_of(problem, normalisation, line);
      float along = 0;
      GLOAM_UNROLL
      for (int place = 0; place < kMostStreams; ++place) {
        along += on_line<kOdd>(matrix, line, place) * on_line<kOdd>(gradient, line, place);
      }
      GLOAM_UNROLL
      for (int place = 0; place < kMostStreams; ++place) {
        if (place >= problem.streams) continue;
        on_line<kOdd>(gradient, line, place) = (on_line<kOdd>(gradient, line, place) - along) / divisor;
        on_line<kOdd>(matrix, line, place) *= divisor;
      }
    }
  }

  GLOAM_DEVICE static void run(const Problem& problem, Shared& /*shared*/) {
    const Sinkhorn& forward = problem.forward;
    if (own_token() >= forward.tokens) return;
    Square matrix = load_square(forward, forward.out);
    Square gradient = load_square(forward, problem.out_gradient);
    for (int index = forward.normalisations - 1; index >= 0; --index) {
      index % 2 == 1 ? undo<true>(forward, index, matrix, gradient) : undo<false>(forward, index, matrix, gradient);
    }
    store_square(forward, problem.gradient, gradient);
  }
};

const Registration<Forward> kForward;
const Registration<Backward> kBackward;

}  // namespace
}  // namespace gloam::kernels::cuda
