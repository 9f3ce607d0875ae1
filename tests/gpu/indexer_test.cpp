#include "kernels/cuda/indexer/problems.h"

#include <cmath>

#include "base/text.h"
#include "gpu/on_gpu.h"
#include "ops/gpu/select_keys.h"
#include "unit/inputs.h"

namespace gloam::test {
namespace {

using kernels::cuda::IndexerScores;
using kernels::cuda::IndexerTopK;

// Kernel and reference sum a score in different orders, so they may choose differently among keys that are that close.
constexpr double kMostRegret = kFloat32Sums.of_rms;

ops::IndexerInputs indexer_inputs(const Packing& packing, int64_t heads, int64_t width) {
  return {gpu_noise({packing.queries(), heads, width}), gpu_noise({packing.queries(), heads}, at::kFloat),
          gpu_noise({packing.keys(), width})};
}

// Small integers make every score exact, and many of them tied.
ops::IndexerInputs exact_inputs(const Packing& packing, int64_t heads, int64_t width) {
  const ops::IndexerInputs inputs = indexer_inputs(packing, heads, width);
  for (const Tensor& input : {inputs.queries, inputs.weights, inputs.keys}) input.round_();
  return inputs;
}

Tensor reference_selection(const ops::IndexerInputs& inputs, const Packing& packing, int64_t slots) {
  return ops::select_keys(kReferenceKernels, inputs, packing.runs, slots).cpu();
}

void expect_equals_reference(const ops::IndexerInputs& inputs, const Packing& packing, int64_t slots) {
  EXPECT_TRUE(is_close(ops::select_keys(kBFloat16Kernels, inputs, packing.runs, slots).cpu(),
                       reference_selection(inputs, packing, slots), kExact));
}

void expect_best_keys(const ops::IndexerInputs& inputs, const Packing& packing, int64_t slots) {
  Tensor selection;
  expect_launches({IndexerScores::kName, IndexerTopK::kName},
                  [&] { selection = ops::select_keys(kBFloat16Kernels, inputs, packing.runs, slots); });
  EXPECT_LE(ops::selection_regret(inputs, {packing.runs, selection}), kMostRegret);
  const Tensor unused_last = selection.masked_fill(selection < 0, packing.keys()).cpu();
  EXPECT_TRUE(is_close(unused_last, std::get<0>(unused_last.sort(1)), kExact));
}

TEST(GpuIndexer, SelectsTheBestKeysAtThePublishedSizes) {
  const Packing packing = on_real_card() ? whole_samples({20000, 1000, 5000}) : end_of_sample(4200, 7);
  expect_best_keys(indexer_inputs(packing, 32, 128), packing, 2048);
}

TEST(GpuIndexer, TakesOtherWidthsAndNumbersOfHeads) {
  const Packing packing = end_of_sample(200, 11);
  for (const auto [heads, width] : {std::array{64, 128}, {33, 72}, {1, 8}}) {
    SCOPED_TRACE(concat(heads, " heads of ", width));
    expect_best_keys(indexer_inputs(packing, heads, width), packing, 12);
  }
}

TEST(GpuIndexer, EqualsItsReferenceOnExactScoresInAwkwardRuns) {
  for (const Packing& packing : awkward_packings(12)) {
    SCOPED_TRACE(packing.name);
    expect_equals_reference(exact_inputs(packing, 3, 8), packing, 12);
  }
}

TEST(GpuIndexer, GivesTiesToTheLowerPositionAcrossALongRow) {
  const Packing packing = end_of_sample(4500, 3);
  const ops::IndexerInputs inputs = exact_inputs(packing, 1, 8);
  inputs.weights.copy_(at::tensor({1.0F, -1.0F, 0.0F}).unsqueeze(1));  // half of the scores are 0, or -0, or all are
  expect_equals_reference(inputs, packing, 2100);
}

TEST(GpuIndexer, TellsApartScoresThatDifferInTheirLastBits) {
  const Packing packing = end_of_sample(300, 1);
  const Tensor steps = at::randperm(300);
  const Tensor keys = at::zeros({300, 8});
  keys.select(1, 0).fill_(1);
  keys.select(1, 1).copy_(steps.remainder(128) * 0x1p-23);
  keys.select(1, 2).copy_(steps.floor_divide(128) * 0x1p-16);
  // One channel for each head, so that the sum is not the tensor core's, which may cut off low bits.
  const ops::IndexerInputs inputs{to_gpu(at::eye(8).unsqueeze(0)), to_gpu(at::ones({1, 8})), to_gpu(keys)};
  const Tensor best = (steps >= 300 - 12).nonzero().t();
  EXPECT_TRUE(is_close(ops::select_keys(kBFloat16Kernels, inputs, packing.runs, 12).cpu(), best, kExact));
}

TEST(GpuIndexer, BoundsItsScoresByTakingQueriesInBatches) {
  const Packing packing = whole_samples({30, 9, 80});
  const ops::IndexerInputs inputs = exact_inputs(packing, 3, 8);
  const int64_t before = launches_of(IndexerScores::kName);
  const Tensor selection = ops::select_keys_on_gpu(inputs, packing.runs, 12, /*most_scores=*/int64_t{24} * 64);
  EXPECT_GE(launches_of(IndexerScores::kName) - before, 5);
  EXPECT_TRUE(is_close(selection.cpu(), reference_selection(inputs, packing, 12), kExact));
}

// A diverged run must get as far as its loss, which reports the step.
TEST(GpuIndexer, SelectsVisibleKeysWhenScoresAreNaN) {
  const Packing packing = whole_samples({40});
  const ops::IndexerInputs inputs = indexer_inputs(packing, 3, 8);
  inputs.keys.slice(0, 0, 40, 3).fill_(NAN);
  inputs.weights[30].fill_(NAN);
  inputs.weights[31].view(at::kInt).fill_(-1);  // the NaN with the lowest rank
  const Tensor selection = ops::select_keys(kBFloat16Kernels, inputs, packing.runs, 12).cpu();
  EXPECT_TRUE(is_close((selection >= 0).sum(1), at::arange(1, 41).clamp_max(12), kExact));
  EXPECT_TRUE((selection <= at::arange(40).unsqueeze(1)).all().item<bool>());
}

TEST(GpuIndexer, LeavesOtherWidthsToItsReference) {
  const Packing packing = whole_samples({40});
  const int64_t before = launches_of(IndexerScores::kName);
  expect_equals_reference(exact_inputs(packing, 3, 5), packing, 12);
  EXPECT_EQ(launches_of(IndexerScores::kName), before);
}

TEST(GpuIndexerBarriers, AreAllNeeded) {
  const Packing packing = end_of_sample(200, 8);
  const ops::IndexerInputs inputs = indexer_inputs(packing, 32, 128);
  expect_needs_every_barrier([&] { ops::select_keys(kBFloat16Kernels, inputs, packing.runs, 12); });
}

}  // namespace
}  // namespace gloam::test
