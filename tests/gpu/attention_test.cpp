#include <limits>

#include "gpu/on_gpu.h"
#include "kernels/cuda/flash_attention/problems.h"
#include "kernels/cuda/rowwise/problems.h"
#include "kernels/cuda/sparse_attention/problems.h"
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

struct Flash {
  Packing packing;
  int64_t heads;
  int64_t key_heads;
  int64_t key_width;
  int64_t value_width;

  Tensors inputs() const {
    return {gpu_noise({packing.queries(), heads, key_width}), gpu_noise({packing.keys(), key_heads, key_width}),
            gpu_noise({packing.keys(), key_heads, value_width})};
  }

  Attention attention(ops::Memo* memo = nullptr) const {
    return [this, memo](const ops::Backend& backend, const Tensors& x, const Tensor& peaks) {
      return ops::flash_attention(backend, x[0], x[1], x[2], {packing.runs}, 1 / std::sqrt(key_width), peaks, {memo});
    };
  }

  void check() const {
    SCOPED_TRACE(testing::Message() << packing.name << ", " << heads << " heads of " << key_width);
    const int64_t before = launches_of(cuda::flash::KeyGradients::kName);
    expect_like_reference(attention(), inputs());
    EXPECT_EQ(launches_of(cuda::flash::KeyGradients::kName) > before,
              on_hopper() && cuda::flash::has_kernels(key_width, value_width));
  }
};

// Heads of 20 go to LibTorch, as all do on cards other than Hopper.
TEST(FlashAttention, KeepsPackedSamplesApart) {
  for (const Packing& packing : awkward_packings(on_real_card() ? 256 : 8)) {
    if (packing.queries() == 0) continue;
    Flash{packing, 2, 1, 64, 64}.check();
    Flash{packing, 4, 2, 20, 20}.check();
  }
}

TEST(FlashAttention, MatchesItsReferenceAtThePublishedWidths) {
  const Packing packing = on_real_card() ? whole_samples({2100, 129, 700}) : end_of_sample(400, 66);
  for (const auto& [key_width, value_width] : {std::pair(128, 128), {192, 128}, {256, 256}}) {
    Flash{packing, on_real_card() ? 6 : 1, on_real_card() ? 6 : 1, key_width, value_width}.check();
  }
  Flash{on_real_card() ? packing : end_of_sample(20, 3), 10, 5, 128, 128}.check();
}

// Later keys score ever higher, so that every round rescales what came before.
TEST(FlashAttention, FollowsRisingPeaks) {
  const Flash problem{end_of_sample(700, 3), 1, 1, 64, 64};
  Tensors inputs = problem.inputs();
  inputs[0] = inputs[0].abs();
  inputs[1].add_(at::linspace(0, 1, 700, inputs[1].options()).view({-1, 1, 1}));
  expect_like_reference(problem.attention(), inputs);
}

TEST(FlashAttention, NeitherWaitsForTheHostNorRepeatsWhatItHasKept) {
  if (!on_hopper()) GTEST_SKIP() << "only Hopper has these kernels";
  const Flash problem{end_of_sample(100, 3), 2, 1, 64, 64};
  const Tensors inputs = problem.inputs();
  const Tensor gradient = gpu_noise({3, 2, 64});
  expect_launches({cuda::flash::Attention::kName, cuda::flash::QueryGradients::kName}, [&] {
    problem.attention()(kBFloat16Kernels, {inputs[0].detach().requires_grad_(), inputs[1], inputs[2]}, {})
        .backward(gradient);
  });
  ops::Memo memo;
  problem.attention (&memo)(kBFloat16Kernels, inputs, {});
  memo.begin_replay();
  const int64_t before = launches_of(cuda::flash::Attention::kName);
  const Tensors found = results_of(problem.attention(&memo), inputs);
  EXPECT_EQ(launches_of(cuda::flash::Attention::kName), before);
  const Tensors right = results_of(problem.attention(), inputs);
  for (size_t index = 0; index < right.size(); ++index) EXPECT_TRUE(is_close(found[index], right[index], kExact));
}

TEST(KeysAndValues, AreThoseOfATenWithTheirGradients) {
  for (const auto& [content, rope_width] : {std::pair(192, 64), {256, 0}, {20, 4}}) {
    const Operation both = [&](const ops::Backend& backend, const Tensors& x) {
      return at::cat(ops::keys_and_values(backend, x[0], x[1], content), 2);
    };
    const Tensors inputs{gpu_noise({37, 3, content + 128}), gpu_noise({37, rope_width})};
    const Tensors found = output_and_gradients(kBFloat16Kernels, both, inputs);
    const Tensors right = output_and_gradients(kReferenceKernels, both, inputs);
    for (size_t index = 0; index < right.size(); ++index) EXPECT_TRUE(found[index].equal(right[index])) << index;
  }
  EXPECT_GT(launches_of(cuda::CopyHeads::kName), 0);
}

TEST(FlashAttentionBarriers, AreAllNeeded) {
  if (!on_hopper()) GTEST_SKIP() << "only Hopper has these kernels";
  const Flash problem{end_of_sample(400, 70), 3, 1, 64, 64};
  const Tensors inputs = problem.inputs();
  expect_needs_every_barrier([&] { results_of(problem.attention(), inputs); });
}

}  // namespace
}  // namespace gloam::test
