// Each warpgroup has its own queries and their outputs' gradients, and the keys and values stream past.
#include "kernels/cuda/flash_attention/blocks.h"

namespace gloam::kernels::cuda::flash {
namespace {

template <int kKeyWidth, int kValueWidth>
struct QueryKernel {
  using Problem = QueryGradients;
  static constexpr int kThreads = kBlockThreads;
  static constexpr int kKeys = round_keys(kKeyWidth);
  using Block = QueryBlock<kKeys>;
  using Slot = Rows<kKeys, kKeyWidth>;

  struct Shared {
    Rows<kOwnRows, kKeyWidth> queries[2];
    Rows<kOwnRows, kValueWidth> out_gradient[2];
    Ring<Slot, (kValueWidth > 128 ? 3 : 5)> ring;  // a round's values, and then its keys
  };

  static bool fits(const Problem& problem, const Card& card) {
    return has_widths<kKeyWidth, kValueWidth>(problem.inputs, card);
  }
  static int64_t blocks(const Problem& problem) { return int64_t{problem.parts.count} * problem.inputs.heads; }

  GLOAM_DEVICE static void run(const Problem& problem, Shared& shared) {
    if constexpr (compiles_here(true)) {
      const Block block{place_of_block(problem.parts, problem.inputs.heads)};
      shared.ring.open(Filling::kCopies);
      sync_block();
      if (const int warpgroup = warpgroup_index(); warpgroup == kCopier) {
        give_up_registers<kCopierRegisters>();
        copy(problem, block, shared);
      } else {
        take_registers<kMultiplierRegisters>();
        differentiate(problem, block, warpgroup, shared);
      }
    }
  }

  GLOAM_DEVICE static void copy(const Problem& problem, const Block& block, Shared& shared) {
    const Inputs& inputs = problem.inputs;
    block.copy_queries(shared.out_gradient, problem.out_gradient);  // these land with the first turn
    block.copy_queries(shared.queries, inputs.queries);
    GLOAM_NO_UNROLL
    for (int round = 0; round < block.rounds(); ++round) {
      block.template copy_round<kValueWidth>(shared.ring, 2 * round, inputs, inputs.values);
      block.template copy_round<kKeyWidth>(shared.ring, 2 * round + 1, inputs, inputs.keys);
    }
    finish_copies();
  }

  // The four lanes of a row each take every fourth piece.
  GLOAM_DEVICE static Summary summarise(const Problem& problem, const OwnRows& own, int half) {
    const int row = own.has(half) ? own.row(half) : 0;
    const int column = lane_index() % 4 * kPieceColumns;
    const BFloat16* out = row_of(problem.out, row, own.head) + column;
    const BFloat16* gradient = row_of(problem.out_gradient, row, own.head) + column;
    float mean = 0;
    GLOAM_UNROLL
    for (int first = 0; first < kValueWidth; first += 4 * kPieceColumns) {
      const auto one = load<Vector<Pair, 4>>(out + first);
      const auto other = load<Vector<Pair, 4>>(gradient + first);
      GLOAM_UNROLL
      for (int index = 0; index < 4; ++index) {
        mean += first_of(one.values[index]) * first_of(other.values[index]) +
                second_of(one.values[index]) * second_of(other.values[index]);
      }
    }
    return {-*row_of(problem.statistics, row, own.head) * kLog2E, sum_over_lanes<4>(mean)};
  }

  GLOAM_DEVICE static void differentiate(const Problem& problem, const Block& block, int warpgroup, Shared& shared) {
    const float scale = problem.inputs.scale;
    const OwnRows own = block.rows_of(warpgroup);
    const Summary summaries[2] = {summarise(problem, own, 0), summarise(problem, own, 1)};
    GLOAM_UNROLL
    for (int half = 0; half < 2; ++half) {
      if (own.has(half) && first_column() == 0) {
        problem.summaries[int64_t{own.row(half)} * problem.inputs.heads + own.head] = summaries[half];
      }
    }

    Sums<kKeyWidth> sums{};
    GLOAM_NO_UNROLL
    for (int round = 0; round < block.rounds(); ++round) {
      Sums<kKeys> to_probabilities;
      Sums<kKeys> scores;
      start_products<kValueWidth>(to_probabilities, shared.out_gradient[warpgroup], shared.ring.take(2 * round));
      const Slot& keys = shared.ring.take(2 * round + 1);
      start_products<kKeyWidth>(scores, shared.queries[warpgroup], keys);
      await_matmuls<1>(to_probabilities);
      shared.ring.release(2 * round);
      await_matmuls(scores);
      block.hide_later_keys(scores, warpgroup, round);
      GLOAM_UNROLL
      for (int index = 0; index < kKeys / 2; ++index) {
        const Summary& summary = summaries[index / 2 % 2];
        float& score = scores.values[index / 4][index % 4];
        score = power_of_two(score * (scale * kLog2E) + summary.exponent_offset) *
                (to_probabilities.values[index / 4][index % 4] - summary.mean_gradient);
      }
      start_weighted_sum(sums, rounded(scores), keys);
      await_matmuls(sums);
      shared.ring.release(2 * round + 1);
    }
    own.store(problem.gradients, sums, {scale, scale});
  }
};

const RegistrationOfAllWidths<QueryKernel> kQueryGradients;

}  // namespace
}  // namespace gloam::kernels::cuda::flash
