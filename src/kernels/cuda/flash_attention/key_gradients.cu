// A block has some keys, and the queries of all heads that share them stream past. One warpgroup finds the
// probabilities and adds up the values' gradients. The other takes the probabilities from it, and adds up the keys'.
#include "kernels/cuda/flash_attention/blocks.h"

namespace gloam::kernels::cuda::flash {
namespace {

template <int kKeyWidth, int kValueWidth>
struct KeyKernel {
  using Problem = KeyGradients;
  static constexpr int kThreads = kBlockThreads;
  static constexpr int kQueries = kKeyWidth > 128 ? 64 : 96;
  static constexpr int kSlots = kValueWidth > 128 ? 2 : 3;
  using Block = Place<Keys>;
  enum Barrier : uint8_t { kProbabilitiesReady = 1 };  // one for each slot

  struct Slot {
    Rows<kQueries, kKeyWidth> queries;
    Rows<kQueries, kValueWidth> out_gradient;
    Summary summaries[kQueries];
  };

  struct Shared {
    Rows<kBlockKeys, kKeyWidth> keys;
    Rows<kBlockKeys, kValueWidth> values;
    Ring<Slot, kSlots> ring;
    Vector<Pair, 4> probabilities[kSlots][kQueries / kStep][kWarpgroup];
  };

  // The queries of one turn, and their head.
  struct Round {
    int turn;
    int first_row;
    int count;  // until the end of their run
    int position;
    int head;
  };

  static bool fits(const Problem& problem, const Card& card) {
    return has_widths<kKeyWidth, kValueWidth>(problem.inputs, card);
  }
  static int64_t blocks(const Problem& problem) { return int64_t{problem.parts.count} * problem.inputs.key_heads; }

  GLOAM_DEVICE static void run(const Problem& problem, Shared& shared) {
    if constexpr (compiles_here(true)) {
      const Block block = place_of_block(problem.parts, problem.inputs.key_heads);
      shared.ring.open(Filling::kCopies);
      sync_block();
      if (const int warpgroup = warpgroup_index(); warpgroup == kCopier) {
        give_up_registers<kCopierRegisters>();
        copy(problem, block, shared);
      } else {
        take_registers<kMultiplierRegisters>();
        warpgroup == 0 ? add_up_values(problem, block, shared) : add_up_keys(problem, block, shared);
      }
    }
  }

  template <typename Visit>
  GLOAM_DEVICE static void for_rounds(const Problem& problem, const Block& block, const Visit& visit) {
    const int group = problem.inputs.heads / problem.inputs.key_heads;
    int turn = 0;
    GLOAM_NO_UNROLL
    for (int index = 0; index < block.part.runs * group; ++index) {
      const Queries run = problem.runs[block.part.first_run + index / group];
      const int head = block.head * group + index % group;
      GLOAM_NO_UNROLL
      for (int done = block.part.position - smaller(block.part.position, run.position); done < run.count;
           done += kQueries) {
        visit(Round{turn++, run.first_row + done, run.count - done, run.position + done, head});
      }
    }
  }

  // Past the end of a run all is zero, and so adds nothing.
  GLOAM_DEVICE static void copy(const Problem& problem, const Block& block, Shared& shared) {
    const Inputs& inputs = problem.inputs;
    shared.keys.copy(inputs.keys, block.part.first_row, block.part.count, block.head);  // with the first turn
    shared.values.copy(inputs.values, block.part.first_row, block.part.count, block.head);
    for_rounds(problem, block, [&](const Round& round) {
      Slot& slot = shared.ring.claim(round.turn);
      slot.queries.copy(inputs.queries, round.first_row, round.count, round.head);
      slot.out_gradient.copy(problem.out_gradient, round.first_row, round.count, round.head);
      if (const int query = thread_in_warpgroup(); query < kQueries) {
        const int64_t row = round.first_row + (query < round.count ? query : 0);
        copy_async(&slot.summaries[query], &problem.summaries[row * inputs.heads + round.head], query < round.count);
      }
      shared.ring.end_copies(round.turn);
    });
    finish_copies();
  }

  GLOAM_DEVICE static const Summary& summary_of(const Slot& slot, int index) {
    return slot.summaries[index / 4 * 8 + index % 2 + first_column()];
  }

  GLOAM_DEVICE static void add_up_values(const Problem& problem, const Block& block, Shared& shared) {
    const float exponent_scale = problem.inputs.scale * kLog2E;
    Sums<kValueWidth> sums{};
    for_rounds(problem, block, [&](const Round& round) {
      const Slot& slot = shared.ring.take(round.turn);
      Sums<kQueries> scores;
      start_products<kKeyWidth>(scores, shared.keys, slot.queries);
      await_matmuls(scores);
      if (const int last_seen = round.position - block.part.position; last_seen < kBlockKeys - 1) {
        hide_scores(scores, [&](int half, int query) { return upper_row() + 8 * half > last_seen + query; });
      }
      GLOAM_UNROLL
      for (int index = 0; index < kQueries / 2; ++index) {
        float& score = scores.values[index / 4][index % 4];
        score = power_of_two(score * exponent_scale + summary_of(slot, index).exponent_offset);
      }
      const Weights<kQueries> probabilities = rounded(scores);
      GLOAM_UNROLL
      for (int step = 0; step < kQueries / kStep; ++step) {
        const auto& [a, b, c, d] = probabilities.steps[step].pairs;
        shared.probabilities[round.turn % kSlots][step][thread_in_warpgroup()] = {{a, b, c, d}};
      }
      arrive_at_barrier(kProbabilitiesReady + round.turn % kSlots, 2 * kWarpgroup);
      start_weighted_sum(sums, probabilities, slot.out_gradient);
      await_matmuls(sums);
      shared.ring.release(round.turn);
    });
    OwnRows{block.part.first_row, block.part.count, block.head}.store(problem.value_gradients, sums, {1, 1});
  }

  GLOAM_DEVICE static void add_up_keys(const Problem& problem, const Block& block, Shared& shared) {
    Sums<kKeyWidth> sums{};
    for_rounds(problem, block, [&](const Round& round) {
      const Slot& slot = shared.ring.take(round.turn);
      Sums<kQueries> gradients;  // of the probabilities, and then of the logits
      start_products<kValueWidth>(gradients, shared.values, slot.out_gradient);
      await_matmuls(gradients);
      sync_barrier(kProbabilitiesReady + round.turn % kSlots, 2 * kWarpgroup);
      GLOAM_UNROLL
      for (int step = 0; step < kQueries / kStep; ++step) {
        const Vector<Pair, 4> pairs = shared.probabilities[round.turn % kSlots][step][thread_in_warpgroup()];
        GLOAM_UNROLL
        for (int index = 8 * step; index < 8 * step + 8; ++index) {
          const Pair pair = pairs.values[index / 2 % 4];
          float& gradient = gradients.values[index / 4][index % 4];
          gradient =
              (index % 2 == 0 ? first_of(pair) : second_of(pair)) * (gradient - summary_of(slot, index).mean_gradient);
        }
      }
      start_weighted_sum(sums, rounded(gradients), slot.queries);
      await_matmuls(sums);
      shared.ring.release(round.turn);
    });
    const float scale = problem.inputs.scale;
    OwnRows{block.part.first_row, block.part.count, block.head}.store(problem.key_gradients, sums, {scale, scale});
  }
};

const RegistrationOfAllWidths<KeyKernel> kKeyGradients;

}  // namespace
}  // namespace gloam::kernels::cuda::flash
