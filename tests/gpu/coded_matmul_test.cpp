#include "kernels/cuda/coded_matmul.h"

#include "base/text.h"
#include "gpu/on_gpu.h"
#include "kernels/cuda/dequantize.h"
#include "ops/gpu/proof.h"
#include "ops/linear.h"

namespace gloam::test {
namespace {

using kernels::cuda::CodedMatmul;

enum class Scheme : uint8_t { kFloat8Blocks, kFloat8Channels, kNvfp4, kNvfp4Dividing, kMxfp4, kInt4 };

struct Experts {
  Scheme scheme;
  int64_t outer;
  int64_t inner;
  int64_t rank;
  Shape counts;
  size_t stacks = 2;

  int64_t members() const { return std::ssize(counts); }

  Stored random_stack() const {
    const int64_t rows = members() * outer;
    if (scheme == Scheme::kFloat8Blocks) return quantize(at::randn({rows, inner}), {128, 128});
    if (scheme == Scheme::kFloat8Channels) return quantize(at::randn({rows, inner}), {1, inner});
    const Tensor words = at::randint(INT32_MIN, INT32_MAX, {rows, inner / 8}, at::kInt);
    if (scheme == Scheme::kInt4) return Stored::nibbles(words, at::rand({rows, inner / 32}).to(at::kBFloat16), 32, {});
    if (scheme == Scheme::kMxfp4) {
      return Stored::nibbles(words, at::randint(123, 128, {rows, inner / 32}, at::kByte), 32, {.floats = true});
    }
    Stored stack = Stored::nibbles(words, at::rand({rows, inner / 16}).to(at::kFloat8_e4m3fn), 16,
                                   {.floats = true, .divides = scheme == Scheme::kNvfp4Dividing});
    stack.outer = at::rand({members(), 1}) + 0.5;
    return stack;
  }

  // Against float32 member by member, from the decoding of the CPU.
  void check() const {
    SCOPED_TRACE(concat("scheme ", static_cast<int>(scheme), ", ", outer, " x ", inner, ", rank ", rank));
    std::vector<Stored> bases;
    Tensors decoded;
    Tensors inputs{gpu_noise({c10::sum_integers(counts), inner})};
    for (size_t index = 0; index < stacks; ++index) {
      const Stored stack = random_stack();
      bases.push_back(stack.to(gpu()->device()));
      for (int64_t member = 0; member < members(); ++member) {
        decoded.push_back(to_gpu(stack.member(member, members()).to_float32()));
      }
      if (rank == 0) continue;
      inputs.insert(inputs.end(), {to_gpu(at::randn({members() * rank, inner})),
                                   to_gpu(at::randn({members() * outer, rank}) / std::sqrt(rank))});
    }
    const auto project = [&](const ops::Backend& backend, const Tensors& in) {
      std::vector<ops::Weight> weights(bases.begin(), bases.end());
      for (size_t index = 0; rank > 0 && index < stacks; ++index) {
        weights[index] = {bases[index], in[2 * index + 1], in[2 * index + 2], 0.5};
      }
      if (backend.uses_gpu_kernel(in[0])) return at::cat(ops::stacked_linear(backend, in[0], weights, counts), 1);
      Tensors parts = in[0].to(at::kFloat).split_with_sizes(counts);
      for (int64_t member = 0; member < members(); ++member) {
        Tensors matrices;
        for (size_t index = 0; index < stacks; ++index) {
          const auto own = [&](const Tensor& all) { return all.chunk(members())[member]; };
          const Tensor& base = decoded[index * members() + member];
          matrices.push_back(rank > 0 ? base + 0.5 * own(weights[index].b).mm(own(weights[index].a)) : base);
        }
        parts[member] = parts[member].mm(at::cat(matrices).t());
      }
      return at::cat(parts).to(at::kBFloat16);
    };
    const int64_t before = launches_of(CodedMatmul::kName);
    EXPECT_LT(ops::error_against_reference(project, inputs), 0x1p-7);
    EXPECT_EQ(launches_of(CodedMatmul::kName) - before, on_hopper() ? 2 : 0);
  }
};

TEST(CodedMatmul, TakesEveryScheme) {
  for (const Scheme scheme : {Scheme::kFloat8Blocks, Scheme::kFloat8Channels, Scheme::kNvfp4, Scheme::kNvfp4Dividing,
                              Scheme::kMxfp4, Scheme::kInt4}) {
    Experts{scheme, 128, 384, 0, {5, 0, 33}}.check();
    if (on_real_card()) Experts{scheme, 1024, 1536, 16, {700, 0, 1, 256, 321, 90, 2000, 161}}.check();
  }
}

TEST(CodedMatmul, TakesEveryNumberOfRows) {
  Shape counts{CodedMatmul::kMostRows + 1};
  for (int64_t rows = CodedMatmul::kRowMultiple; rows <= CodedMatmul::kMostRows; rows += CodedMatmul::kRowMultiple) {
    counts.push_back(rows - std::ssize(counts) % 2 * (CodedMatmul::kRowMultiple - 1));
  }
  Experts{Scheme::kFloat8Blocks, 128, 128, 0, counts, 1}.check();
}

TEST(CodedMatmul, TakesAdaptersOfAnyRank) {
  for (const int64_t rank : {3, 32, 40}) Experts{Scheme::kFloat8Blocks, 256, 128, rank, {9, 0, 20}}.check();
}

TEST(CodedMatmul, TakesMoreTasksThanThereAreMultiprocessors) {
  Experts{Scheme::kFloat8Blocks, 128, 128, 8, Shape(gpu()->facts().multiprocessors + 3, 1), 1}.check();
}

// One-hot inputs pick the weights out, in either direction.
TEST(CodedMatmul, GivesEachWeightTheBitsOfItsDequantisation) {
  for (const Scheme scheme : {Scheme::kFloat8Blocks, Scheme::kNvfp4, Scheme::kNvfp4Dividing, Scheme::kInt4}) {
    Stored stack = Experts{scheme, 128, 128, 0, {128}}.random_stack();
    if (scheme == Scheme::kFloat8Blocks) {
      const Tensor codes = at::arange(128 * 128);
      stack.values = (codes % 127 + codes % 2 * 128).to(at::kByte).view({128, 128}).view(at::kFloat8_e4m3fn);
    }
    const Tensor ones = to_gpu(at::eye(128, at::kBFloat16));
    const Tensor x = ones.clone().requires_grad_();
    const Tensor out = ops::stacked_linear(kBFloat16Kernels, x, {{stack.to(gpu()->device())}}, {128}).front();
    out.backward(ones);
    const Tensor right = stack.to_float32().to(at::kBFloat16);
    EXPECT_TRUE(is_close(out.detach().cpu(), right.t(), kExact));
    EXPECT_TRUE(is_close(x.grad().cpu(), right, kExact));
  }
}

TEST(CodedMatmul, NeitherWidensNorWaits) {
  if (!on_hopper()) GTEST_SKIP() << "only Hopper has this kernel";
  const Experts experts{Scheme::kFloat8Blocks, 128, 128, 0, {3, 2}};
  const ops::Weight stack{experts.random_stack().to(gpu()->device())};
  const Tensor x = gpu_noise({5, 128});
  const int64_t before = launches_of(kernels::cuda::Dequantize::kName);
  expect_launches({CodedMatmul::kName}, [&] { ops::stacked_linear(kBFloat16Kernels, x, {stack}, experts.counts); });
  EXPECT_EQ(launches_of(kernels::cuda::Dequantize::kName), before);
}

TEST(CodedMatmulBarriers, AreAllNeeded) {
  if (!on_hopper()) GTEST_SKIP() << "only Hopper has this kernel";
  const Experts experts{Scheme::kFloat8Blocks, 128, 512, 0, {3}};
  const ops::Weight stack{experts.random_stack().to(gpu()->device())};
  const Tensor x = gpu_noise({3, 512});
  expect_needs_every_barrier([&] { ops::stacked_linear(kBFloat16Kernels, x, {stack}, experts.counts); });
}

}  // namespace
}  // namespace gloam::test
