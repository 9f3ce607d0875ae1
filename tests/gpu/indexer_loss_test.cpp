#include "ops/indexer_loss.h"

#include "base/text.h"
#include "gpu/on_gpu.h"
#include "kernels/cuda/indexer/loss.h"
#include "model/layers/key_pools.h"
#include "ops/gpu/proof.h"
#include "unit/inputs.h"

namespace gloam::test {
namespace {

constexpr int64_t kSlots = 6;

struct Case {
  Tensors inputs;
  ops::Teacher teacher;
  ops::Visibility visibility;
  int64_t pool_size;

  // The student's values are those of bfloat16, so that the kernel and its reference agree on every sign.
  Case(const Packing& packing, int64_t size, bool selects)
      : inputs{gpu_noise({packing.queries(), 11, 16}).to(at::kFloat),
               gpu_noise({packing.queries(), 11}, at::kFloat, 0.1), gpu_noise({packing.keys(), 16}).to(at::kFloat)},
        teacher{gpu_noise({packing.queries(), 9, 24}), gpu_noise({packing.keys(), 24}), 0.3},
        visibility{packing.runs},
        pool_size(size) {
    if (!selects) return;
    const KeyPools pools(packing.runs, size, at::kCPU);
    visibility.selection = to_gpu(pools.to_tokens(random_selection({"pools", pools.runs()}, kSlots)));
  }

  Operation loss(int64_t most_scores) const {
    return [this, most_scores](const ops::Backend& backend, const Tensors& in) {
      return ops::indexer_loss(backend, {{in[0], in[1], in[2]}, pool_size, kSlots}, teacher, visibility, most_scores);
    };
  }
};

// Small blocks of late queries gather their keys, and one large block of early ones scores them all.
TEST(IndexerLossOnGpu, MatchesItsReferenceWithPoolsSelectionsAndAnyBlocks) {
  const Packing cut{"a later part", {{{0, 9}, 290, 4}}};
  for (const Packing& packing : {whole_samples({2, 23, 1, 7}), cut}) {
    for (const int64_t pool_size : {1, 3}) {
      for (const bool selects : {false, true}) {
        const Case given(packing, pool_size, selects);
        for (const int64_t most_scores : {2000, 1'000'000}) {
          SCOPED_TRACE(
              concat(packing.name, ", pools of ", pool_size, selects ? ", sparse, " : ", dense, ", most_scores));
          EXPECT_LT(ops::error_against_reference(given.loss(most_scores), given.inputs), 0x1p-7);
        }
        expect_launches({kernels::cuda::IndexerLoss::kName},
                        [&] { given.loss(1'000'000)(kBFloat16Kernels, given.inputs); });
      }
    }
  }
}

TEST(IndexerLossBarriers, AreAllNeeded) {
  const Case given({"a later part", {{{0, 2}, 290, 0}}}, 1, false);
  expect_needs_every_barrier([&] { given.loss(1'000'000)(kBFloat16Kernels, given.inputs); });
}

}  // namespace
}  // namespace gloam::test
