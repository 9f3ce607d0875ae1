// A row is read twice, the second time from the cache.
#include "kernels/cuda/kernel.h"
#include "kernels/cuda/rowwise/octets.h"

namespace gloam::kernels::cuda {
namespace {

// So many neighbouring threads share each row that is wider than kAbove, and at most kUpTo wide.
template <int kTeam, int64_t kAbove, int64_t kUpTo>
struct Teams {
  static constexpr int kThreads = 256;
  static constexpr int kStep = kTeam * kOctet;
  static_assert(kTeam <= kWarp || kTeam == kThreads);

  struct Shared {
    float of_warps[2][kThreads / kWarp];
  };

  template <typename Problem>
  static bool fits(const Problem& problem, const Card& /*card*/) {
    return problem.extent.in_octets() && kAbove < problem.extent.width && problem.extent.width <= kUpTo;
  }
  template <typename Problem>
  static int64_t blocks(const Problem& problem) {
    return blocks_for(problem.extent.rows, kThreads / kTeam);
  }

  GLOAM_DEVICE static int64_t own_row() { return int64_t{block_index()} * (kThreads / kTeam) + thread_index() / kTeam; }

  // Calls visit(column) for this thread's octets, of which a team past the last row has none.
  template <typename Visit>
  GLOAM_DEVICE static void for_columns(const Extent& extent, const Visit& visit) {
    const int64_t end = own_row() < extent.rows ? extent.width : 0;
    for (int64_t column = int64_t{thread_index() % kTeam} * kOctet; column < end; column += kStep) visit(column);
  }

  GLOAM_DEVICE static float mean(float sum, const Extent& extent, float (&of_warps)[kThreads / kWarp]) {
    sum = sum_over_lanes<(kTeam < kWarp ? kTeam : kWarp)>(sum);
    if constexpr (kTeam > kWarp) {
      if (lane_index() == 0) of_warps[warp_index()] = sum;
      sync_block();
      sum = 0;
      for (const float part : of_warps) sum += part;
    }
    return sum / static_cast<float>(extent.width);
  }
};

template <typename Team>
struct Forward : Team {
  using Problem = RmsNorm;

  GLOAM_DEVICE static void run(const Problem& problem, Team::Shared& shared) {
    const int64_t row = Team::own_row();
    float squares = 0;
    Team::for_columns(problem.extent, [&](int64_t column) {
      const Octet x = load_octet(problem.x, row, column);
      squares += dot(x, x);
    });
    const float scale = 1 / sqrtf(Team::mean(squares, problem.extent, shared.of_warps[0]) + problem.epsilon);
    Team::for_columns(problem.extent, [&](int64_t column) {
      const Octet x = load_octet(problem.x, row, column);
      store_octet(problem.out, row, column, x * scale * load_octet(problem.weight + column));
    });
  }
};

template <typename Team>
struct Backward : Team {
  using Problem = RmsNormBackward;

  GLOAM_DEVICE static void run(const Problem& problem, Team::Shared& shared) {
    const int64_t row = Team::own_row();
    const auto to_normalised = [&](int64_t column) {
      return load_octet(problem.out_gradient, row, column) * load_octet(problem.weight + column);
    };
    float squares = 0;
    float along = 0;
    Team::for_columns(problem.extent, [&](int64_t column) {
      const Octet x = load_octet(problem.x, row, column);
      squares += dot(x, x);
      along += dot(x, to_normalised(column));
    });
    const float scale = 1 / sqrtf(Team::mean(squares, problem.extent, shared.of_warps[0]) + problem.epsilon);
    const float taken = -Team::mean(along, problem.extent, shared.of_warps[1]) * scale * scale;
    Team::for_columns(problem.extent, [&](int64_t column) {
      const Octet x = load_octet(problem.x, row, column);
      store_octet(problem.x_gradient, row, column, (to_normalised(column) + x * taken) * scale);
      if (column == 0) problem.scales[row] = scale;
    });
  }
};

struct WeightGradient {
  using Problem = RmsNormWeightGradient;
  static constexpr int kThreads = Strip::kThreads;
  struct Shared {};

  static bool fits(const Problem& problem, const Card& /*card*/) { return problem.extent.in_octets(); }
  static int64_t blocks(const Problem& problem) { return Strip::blocks(problem.extent); }

  GLOAM_DEVICE static void run(const Problem& problem, Shared& /*shared*/) {
    const Strip strip = Strip::of_thread(problem.extent);
    if (strip.empty()) return;
    Octet sum{};
    for (int64_t row = strip.first_row; row < strip.end_row; ++row) {
      const Octet normalised = load_octet(problem.x, row, strip.column) * problem.scales[row];
      sum = sum + normalised * load_octet(problem.out_gradient, row, strip.column);
    }
    store_octet(problem.parts + strip.index * problem.extent.width + strip.column, sum);
  }
};

using Narrow = Teams<16, 0, 256>;
using Middling = Teams<kWarp, 256, 1024>;
using Wide = Teams<256, 1024, INT64_MAX>;

const Registration<Forward<Narrow>> kNarrow;
const Registration<Forward<Middling>> kMiddling;
const Registration<Forward<Wide>> kWide;
const Registration<Backward<Narrow>> kNarrowBackward;
const Registration<Backward<Middling>> kMiddlingBackward;
const Registration<Backward<Wide>> kWideBackward;
const Registration<WeightGradient> kWeightGradient;

}  // namespace
}  // namespace gloam::kernels::cuda
