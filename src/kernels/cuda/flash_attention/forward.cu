// Each warpgroup has its own queries. It takes the softmax of a round's scores while the tensor cores add up the
// values of the round before.
#include "kernels/cuda/flash_attention/blocks.h"

namespace gloam::kernels::cuda::flash {
namespace {

template <int kKeyWidth, int kValueWidth>
struct ForwardKernel {
  using Problem = Attention;
  static constexpr int kThreads = kBlockThreads;
  static constexpr int kKeys = round_keys(kKeyWidth);
  using Block = QueryBlock<kKeys>;
  using Slot = Rows<kKeys, kKeyWidth>;

  struct Shared {
    Rows<kOwnRows, kKeyWidth> queries[2];
    Ring<Slot, 5> ring;  // a round's keys, and then its values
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
        copy(problem.inputs, block, shared);
      } else {
        take_registers<kMultiplierRegisters>();
        attend(problem, block, warpgroup, shared);
      }
    }
  }

  GLOAM_DEVICE static void copy(const Inputs& inputs, const Block& block, Shared& shared) {
    block.copy_queries(shared.queries, inputs.queries);  // they land with the first turn
    GLOAM_NO_UNROLL
    for (int round = 0; round < block.rounds(); ++round) {
      block.template copy_round<kKeyWidth>(shared.ring, 2 * round, inputs, inputs.keys);
      block.template copy_round<kValueWidth>(shared.ring, 2 * round + 1, inputs, inputs.values);
    }
    finish_copies();
  }

  GLOAM_DEVICE static void attend(const Problem& problem, const Block& block, int warpgroup, Shared& shared) {
    const float scale = problem.inputs.scale;
    Softmax softmax;
    Sums<kValueWidth> sums{};
    Sums<kKeys> scores;
    start_products<kKeyWidth>(scores, shared.queries[warpgroup], shared.ring.take(0));
    await_matmuls(scores);
    shared.ring.release(0);
    block.hide_later_keys(scores, warpgroup, 0);
    softmax.advance(scores, 0, scale * kLog2E);
    softmax.advance(scores, 1, scale * kLog2E);
    Weights<kKeys> weights = rounded(scores);
    GLOAM_NO_UNROLL
    for (int round = 1; round < block.rounds(); ++round) {
      start_products<kKeyWidth>(scores, shared.queries[warpgroup], shared.ring.take(2 * round));
      start_weighted_sum(sums, weights, shared.ring.take(2 * round - 1));
      await_matmuls<1>(scores);
      shared.ring.release(2 * round);
      block.hide_later_keys(scores, warpgroup, round);
      const float upper = softmax.advance(scores, 0, scale * kLog2E);
      const float lower = softmax.advance(scores, 1, scale * kLog2E);
      await_matmuls(sums, scores);
      shared.ring.release(2 * round - 1);
      shrink(sums, upper, lower);
      weights = rounded(scores);
    }
    start_weighted_sum(sums, weights, shared.ring.take(2 * block.rounds() - 1));
    await_matmuls(sums);
    const OwnRows own = block.rows_of(warpgroup);
    own.store(problem.out, sums,
              {softmax.finish(0, scale, own.in(problem.statistics, 0)),
               softmax.finish(1, scale, own.in(problem.statistics, 1))});
  }
};

const RegistrationOfAllWidths<ForwardKernel> kForward;

}  // namespace
}  // namespace gloam::kernels::cuda::flash
