#include "ops/top_k.h"

#include <cmath>

#include "base/text.h"
#include "checks.h"
#include "inputs.h"

namespace gloam::test {
namespace {

// Kernel and reference sum a score in different orders, so they may choose differently among keys that are that close.
constexpr double kMostRegret = kFloat32Sums.of_rms;

ops::IndexerInputs indexer_inputs(const Packing& packing, int64_t heads, int64_t width, at::ScalarType type) {
  return {noise({packing.queries(), heads, width}, type), noise({packing.queries(), heads}),
          noise({packing.keys(), width}, type)};
}

Tensor reference_selection(const ops::IndexerInputs& inputs, const Packing& packing, int64_t slots) {
  return ops::select_keys(kReferenceKernels, inputs, packing.runs, slots);
}

void expect_best_keys(const ops::IndexerInputs& inputs, const Packing& packing, int64_t slots) {
  const Tensor selection = ops::select_keys(kFloat32Kernels, inputs, packing.runs, slots);
  EXPECT_LE(ops::selection_regret(inputs, {packing.runs, selection}), kMostRegret);
  const Tensor unused_last = selection.masked_fill(selection < 0, packing.keys());
  EXPECT_TRUE(is_close(unused_last, std::get<0>(unused_last.sort(1)), kExact));
}

GLOAM_SUITE_FOR_EACH_TYPE(IndexerKernel);

TEST_P(IndexerKernel, TakesAnyWidthAndNumberOfHeads) {
  const Packing packing = end_of_sample(700, 50);
  for (const auto [heads, width] : {std::array{16, 128}, {1, 1}, {7, 37}}) {
    SCOPED_TRACE(concat(heads, " heads of ", width));
    expect_best_keys(indexer_inputs(packing, heads, width, type()), packing, 100);
  }
}

// Small integers make every score exact, and most of them tied.
TEST_P(IndexerKernel, EqualsItsReferenceOnExactScoresInAwkwardRuns) {
  constexpr int64_t kSlots = 12;
  for (const Packing& packing : awkward_packings(kSlots)) {
    SCOPED_TRACE(packing.name);
    const ops::IndexerInputs inputs = indexer_inputs(packing, 3, 5, type());
    for (const Tensor& input : {inputs.queries, inputs.weights, inputs.keys}) input.round_();
    EXPECT_TRUE(is_close(ops::select_keys(kFloat32Kernels, inputs, packing.runs, kSlots),
                         reference_selection(inputs, packing, kSlots), kExact));
  }
}

TEST_P(IndexerKernel, GivesTiesToTheLowerPosition) {
  const Packing packing = end_of_sample(600, 1);
  const ops::IndexerInputs inputs{at::ones({1, 1, 1}, type()), at::ones({1, 1}), at::ones({600, 1}, type())};
  inputs.keys[1] = 0;
  inputs.keys[500] = 2;
  const Tensor expected = index_tensor({0, 2, 3, 500}).unsqueeze(0);
  EXPECT_TRUE(is_close(ops::select_keys(kFloat32Kernels, inputs, packing.runs, 4), expected, kExact));
  EXPECT_TRUE(is_close(reference_selection(inputs, packing, 4), expected, kExact));
}

// A diverged run must get as far as its loss, which reports the step.
TEST_P(IndexerKernel, SelectsVisibleKeysWhenScoresAreNaN) {
  const Packing packing = whole_samples({90});
  const ops::IndexerInputs inputs = indexer_inputs(packing, 3, 8, type());
  inputs.keys.slice(0, 0, 90, 3).fill_(NAN);
  inputs.weights[50].fill_(NAN);
  for (const Tensor& selection :
       {ops::select_keys(kFloat32Kernels, inputs, packing.runs, 10), reference_selection(inputs, packing, 10)}) {
    EXPECT_TRUE(is_close((selection >= 0).sum(1), at::arange(1, 91).clamp_max(10), kExact));
    EXPECT_TRUE((selection <= at::arange(90).unsqueeze(1)).all().item<bool>());
  }
}

TEST_P(IndexerKernel, GivesTheSameBitsOnAnyThreads) {
  const Packing packing = whole_samples({400, 90});
  const ops::IndexerInputs inputs = indexer_inputs(packing, 4, 32, type());
  expect_same_bits_on_any_threads([&] { return Tensors{ops::select_keys(kFloat32Kernels, inputs, packing.runs, 64)}; });
}

TEST(TopK, GivesTiesToTheLowerIndex) {
  const Tensor scores = index_tensor({1, 3, 1, 1, 2, 0, 0, 0, 0, 0}).view({2, 5}).to(at::kFloat);
  EXPECT_EQ(to_vector(ops::top_k(scores, 3)), (Shape{0, 1, 4, 0, 1, 2}));
}

TEST(Regret, IsTheWorstMissAsAShareOfTheRms) {
  const Tensor scores = at::tensor({1.0F, 7.0F, -INFINITY}).unsqueeze(0);  // the RMS of those on offer is 5
  const auto only = [](int64_t column) { return at::arange(3).eq(column).unsqueeze(0); };
  EXPECT_EQ(ops::regret(scores, only(1)), 0);
  EXPECT_NEAR(ops::regret(scores, only(0)), 6.0 / 5, 1e-6);
}

TEST(Regret, ShowsARandomOrMalformedSelection) {
  const Packing packing = whole_samples({60});
  const ops::IndexerInputs inputs = indexer_inputs(packing, 4, 16, at::kFloat);
  EXPECT_GT(ops::selection_regret(inputs, {packing.runs, random_selection(packing, 8)}), 1);
  for (const int last_position : {-1, 31}) {  // a key too few, and one from the future
    const Tensor selection = ops::select_keys(kFloat32Kernels, inputs, packing.runs, 8);
    selection[30][7] = last_position;
    EXPECT_EQ(ops::selection_regret(inputs, {packing.runs, selection}), INFINITY);
  }
}

GLOAM_SUITE_FOR_EACH_TYPE(IndexerInProduction);

TEST_P(IndexerInProduction, SelectsTheBestKeys) {
  for (const Packing& packing : {end_of_sample(2100, 100), end_of_sample(9000, 50)}) {
    expect_best_keys(indexer_inputs(packing, 32, 128, type()), packing, 2048);
  }
}

}  // namespace
}  // namespace gloam::test
