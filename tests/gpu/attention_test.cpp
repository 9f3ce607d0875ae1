#include "kernels/cuda/sparse_attention/problems.h"

#include <limits>

#include "gpu/on_gpu.h"
#include "unit/inputs.h"

namespace gloam::test {
namespace {

namespace cuda = kernels::cuda;

// Probabilities and the scores' gradients are rounded to bfloat16 before they are summed, each by up to 2^-9.
constexpr Tolerance kRoundedWeights{.relative = 0x1p-7, .of_rms = 0x1p-5};

using Attention = std::function<Tensor(const ops::Backend& backend, const Tensors& inputs, const Tensor& peaks)>;

// The output, the gradients and the peaks, on the host.
Tensors results_of(const Attention& attention, const Tensors& inputs, const ops::Backend& backend = kBFloat16Kernels) {
  const Tensor peaks = at::full({inputs[0].size(1)}, std::numeric_limits<float>::lowest(), float32_like(inputs[0]));
  Tensors results =
      output_and_gradients([&](const Tensors& leaves) { return attention(backend, leaves, peaks); }, inputs);
  results.push_back(peaks);
  for (Tensor& result : results) result = result.cpu();
  return results;
}

// Rows differ much in size: a first key is attended to by all, and a last one by one query. So each is held to its own.
void expect_close_by_row(const Tensor& found, const Tensor& right) {
  if (right.numel() == 0) return;
  const Tensor sizes = right.to(at::kFloat).flatten(1).square().mean(1).sqrt();
  const Tensor scale = (sizes + 0.25 * sizes.mean() + 1e-3).unsqueeze(1);
  EXPECT_TRUE(is_close(found.flatten(1) / scale, right.flatten(1) / scale,
                       {.relative = kRoundedWeights.relative, .absolute = 2 * kRoundedWeights.of_rms}));
  EXPECT_LE((found.to(at::kFloat) - right).norm().item<float>(),
            0x1p-7 * right.to(at::kFloat).norm().item<float>() + 1e-2);
}

void expect_like_reference(const Attention& attention, const Tensors& inputs) {
  const Tensors found = results_of(attention, inputs);
  const Tensors again = results_of(attention, inputs);
  const Tensors right = results_of(attention, inputs, kReferenceKernels);
  for (size_t index = 0; index < right.size(); ++index) {
    SCOPED_TRACE(index);
    EXPECT_TRUE(is_close(again[index], found[index], kExact));
    if (index + 1 < right.size()) expect_close_by_row(found[index], right[index]);
  }
  EXPECT_TRUE(is_close(found.back(), right.back(), kFloat32Sums));
}

struct Sparse {
  Packing packing;
  int64_t heads = 64;
  int64_t rope_width = cuda::kRope;
  int64_t slots = 0;

  Tensors inputs() const {
    return {gpu_noise({packing.queries(), heads, cuda::kLatent}), gpu_noise({packing.queries(), heads, rope_width}),
            gpu_noise({packing.keys(), cuda::kLatent + rope_width})};
  }

  Attention attention(const Tensor& selection) const {
    return [visibility = ops::Visibility{packing.runs, selection.defined() ? to_gpu(selection) : selection}](
               const ops::Backend& backend, const Tensors& x, const Tensor& peaks) {
      return ops::sparse_attention(backend, x[0], x[1], x[2], visibility, 0.07, peaks);
    };
  }
  Attention attention() const { return attention(slots > 0 ? random_selection(packing, slots) : Tensor()); }

  void check() const {
    SCOPED_TRACE(testing::Message() << packing.name << ", " << heads << " heads, RoPE width " << rope_width << ", top-"
                                    << slots);
    const int64_t before = launches_of(cuda::SparseWeights::kName);
    expect_like_reference(attention(), inputs());
    EXPECT_GT(launches_of(cuda::SparseWeights::kName), before);
  }
};

TEST(SparseAttention, MatchesItsReferenceAtThePublishedSizes) {
  Sparse{end_of_sample(on_real_card() ? 5000 : 2100, on_real_card() ? 1500 : 1), 64, 64, 2048}.check();
  Sparse{end_of_sample(9000, on_real_card() ? 1500 : 1), 64, 0, 2051}.check();
}

TEST(SparseAttention, TakesAnyNumberOfHeads) {
  for (const int64_t heads : {1, 8, 20, 72}) Sparse{end_of_sample(400, 2), heads, 64, 70}.check();
}

TEST(SparseAttention, TakesEveryLengthAroundAStage) {
  for (const int64_t length : {1, 33, 49, 65, 97, 193, 258}) {
    Sparse{end_of_sample(length, std::min<int64_t>(length, 2)), 64, length % 2 * 64}.check();
  }
}

TEST(SparseAttention, KeepsPackedSamplesApart) {
  const int64_t slots = on_real_card() ? 100 : 4;
  for (const Packing& packing : on_real_card() ? awkward_packings(slots) : std::vector{whole_samples({1, 6, 14})}) {
    if (packing.queries() == 0) continue;
    Sparse{packing, 16, 64, slots}.check();
    Sparse{packing, 16, 0}.check();
  }
}

TEST(SparseAttention, StopsAtUnusedSlots) {
  const Sparse problem{end_of_sample(500, 4), 64, 64, 130};
  const Tensor selection = random_selection(problem.packing, problem.slots);
  for (const auto& [query, used] : {std::pair(0, 0), {1, 1}, {2, 97}}) selection[query].slice(0, used).fill_(-1);
  expect_like_reference(problem.attention(selection), problem.inputs());
}

// Later keys score ever higher, so that every round rescales what came before.
TEST(SparseAttention, FollowsRisingPeaks) {
  const Sparse problem{end_of_sample(300, 2), 64, 64};
  Tensors inputs = problem.inputs();
  inputs[1] = inputs[1].abs();
  inputs[2].narrow(1, cuda::kLatent, 64).add_(at::linspace(0, 2, 300, inputs[2].options()).unsqueeze(1));
  expect_like_reference(problem.attention(), inputs);
}

TEST(SparseAttention, SavingsChangeNoBit) {
  const Sparse problem{end_of_sample(100, 3), 8, 64, 40};
  const Tensors inputs = problem.inputs();
  const Tensor selection = random_selection(problem.packing, problem.slots);
  ops::Memo memo;
  const Attention saving = [&](const ops::Backend& backend, const Tensors& x, const Tensor& peaks) {
    return ops::sparse_attention(backend, x[0], x[1], x[2], {problem.packing.runs, to_gpu(selection)}, 0.07, peaks,
                                 {&memo, [&] { return inputs[0].clone(); }});
  };
  saving(kBFloat16Kernels, inputs, {});
  memo.begin_replay();
  const int64_t before = launches_of(cuda::SparseAttention::kName);
  const Tensors found = results_of(saving, inputs);
  EXPECT_EQ(launches_of(cuda::SparseAttention::kName), before);
  const Tensors right = results_of(problem.attention(selection), inputs);
  for (size_t index = 0; index < right.size(); ++index) EXPECT_TRUE(is_close(found[index], right[index], kExact));
}

TEST(SparseAttention, DoesNotWaitForTheHost) {
  const Sparse problem{end_of_sample(300, 2), 8, 64, 40};
  const Tensors inputs = problem.inputs();
  const Attention attention = problem.attention();
  const Tensor gradient = gpu_noise({2, 8, cuda::kLatent});
  expect_launches(
      {cuda::SparseAttention::kName, cuda::SparseWeights::kName, cuda::SparseQueryGradients::kName,
       cuda::SumByKey::kName},
      [&] {
        attention(kBFloat16Kernels, {inputs[0].detach().requires_grad_(), inputs[1], inputs[2]}, {}).backward(gradient);
      });
}

TEST(SparseAttentionBarriers, AreAllNeeded) {
  const Sparse problem{end_of_sample(260, 1), 64, 64};
  const Tensors inputs = problem.inputs();
  expect_needs_every_barrier([&] { results_of(problem.attention(), inputs); });
}

// The mock has no flash attention, so there this checks only that the reference keeps to the device.
TEST(FlashAttention, MatchesItsReference) {
  for (const Packing& packing : awkward_packings(on_real_card() ? 200 : 8)) {
    if (packing.queries() == 0) continue;
    for (const auto& [key_heads, key_width, value_width] : {std::tuple(4, 256, 256), {4, 192, 128}, {2, 20, 20}}) {
      SCOPED_TRACE(testing::Message() << packing.name << ", width " << key_width);
      expect_like_reference(
          [&, scale = 1 / std::sqrt(key_width)](const ops::Backend& backend, const Tensors& x, const Tensor& peaks) {
            return ops::flash_attention(backend, x[0], x[1], x[2], {packing.runs}, scale, peaks);
          },
          {gpu_noise({packing.queries(), 4, key_width}), gpu_noise({packing.keys(), key_heads, key_width}),
           gpu_noise({packing.keys(), key_heads, value_width})});
    }
  }
}

}  // namespace
}  // namespace gloam::test
