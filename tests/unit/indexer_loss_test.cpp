#include "ops/indexer_loss.h"

#include "base/text.h"
#include "checks.h"
#include "inputs.h"
#include "model/layers/key_pools.h"

namespace gloam::test {
namespace {

constexpr int64_t kSlots = 6;
constexpr double kScale = 0.4;

// One query at a time. inputs: the student's queries, weights and keys.
Tensor plain_loss(const Tensors& inputs, const ops::Teacher& teacher, const ops::Visibility& visibility) {
  Tensor sum = 0 * (inputs[0].sum() + inputs[1].sum() + inputs[2].sum());
  for (const ops::Run& run : visibility.runs) {
    for (int64_t row = run.rows.begin; row < run.rows.end; ++row) {
      Tensor positions = at::arange(run.position_of(row) + 1);
      if (visibility.selection.defined()) {
        positions = visibility.selection[row].masked_select(visibility.selection[row] >= 0);
      }
      const Tensor keys = positions + run.first_key;
      const Tensor logits =
          teacher.queries[row].to(at::kDouble).mm(teacher.keys.index_select(0, keys).to(at::kDouble).t());
      const Tensor p = (logits * teacher.scale).softmax(1).mean(0);
      const Tensor scores = inputs[1][row].matmul(inputs[0][row].mm(inputs[2].index_select(0, keys).t()).relu());
      sum = sum + (p * (p.log() - scores.log_softmax(0))).sum();
    }
  }
  return sum;
}

TEST(IndexerLoss, MatchesFloat64InBlocksOfAnySize) {
  for (const Packing& packing : awkward_packings(kSlots)) {
    const int64_t queries = packing.queries();
    const Tensors inputs{noise({queries, 3, 8}), noise({queries, 3}, at::kFloat, 0.2), noise({packing.keys(), 8})};
    const ops::Teacher teacher{noise({queries, 4, 10}), noise({packing.keys(), 10}), kScale};
    for (const Tensor& selection : {Tensor(), random_selection(packing, kSlots)}) {
      const ops::Visibility visibility{packing.runs, selection};
      const Tensors expected = output_and_gradients(
          [&](const Tensors& x) { return plain_loss(x, teacher, visibility); }, in_float64(inputs));
      for (const int64_t most_scores : {1, 500, 1'000'000}) {
        SCOPED_TRACE(concat(packing.name, selection.defined() ? ", sparse, " : ", dense, ", most_scores, " scores"));
        const auto loss = [&](const ops::Backend& backend, const Tensors& x) {
          return ops::indexer_loss(backend, {{x[0], x[1], x[2]}, 1, kSlots}, teacher, visibility, most_scores);
        };
        expect_close(output_and_gradients(kFloat32Kernels, loss, inputs), expected,
                     Tolerance{.relative = 1e-4, .of_rms = 1e-4, .absolute = 1e-6});
      }
    }
  }
}

// The blocks decide whether keys are masked or gathered, and the two ways find a query's pools differently.
TEST(IndexerLoss, PoolsDoNotDependOnTheBlocks) {
  constexpr int64_t kPoolSize = 3;
  const Packing packing = whole_samples({2, 150, 7});
  const int64_t tokens = packing.queries();
  const Tensors inputs{noise({tokens, 3, 8}), noise({tokens, 3}, at::kFloat, 0.2), noise({tokens, 8})};
  const ops::Teacher teacher{noise({tokens, 4, 10}), noise({tokens, 10}), kScale};
  const KeyPools pools(packing.runs, kPoolSize, at::kCPU);
  const Tensor selection = pools.to_tokens(random_selection({"pools", pools.runs()}, 2));
  const auto in_blocks_of = [&](int64_t most_scores) {
    const auto student = [](const Tensors& x) { return ops::Student{{x[0], x[1], x[2]}, kPoolSize, 2}; };
    const auto loss = [&](const ops::Backend& backend, const Tensors& x) {
      return ops::indexer_loss(backend, student(x), teacher, {packing.runs, selection}, most_scores);
    };
    Tensors results = output_and_gradients(kFloat32Kernels, loss, inputs);
    results.push_back(ops::attention_recall(student(inputs), teacher, packing.runs, most_scores));
    return results;
  };
  expect_close(in_blocks_of(1), in_blocks_of(1'000'000));
}

}  // namespace
}  // namespace gloam::test
