#include "base/text.h"
#include "gpu/on_gpu.h"
#include "kernels/cuda/dequantize.h"
#include "ops/gpu/grouped_matmul.h"
#include "ops/gpu/operands.h"
#include "ops/gpu/proof.h"
#include "ops/head_loss.h"
#include "ops/linear.h"
#include "parallel/differentiable.h"
#include "unit/nibbles.h"

namespace gloam::test {
namespace {

Stored on_gpu(const Stored& matrix) { return matrix.to(gpu()->device()); }

TEST(Dequantize, GivesEveryCodeTimesItsScale) {
  const Stored matrix = Stored::float8_blocks(
      at::arange(264 * 400).remainder(257).to(at::kByte).view({264, 400}).view(at::kFloat8_e4m3fn),
      at::rand({3, 4}) * 0.01, {128, 128});
  const Stored moved = on_gpu(matrix);
  for (const auto& [rows, columns] :
       {std::pair<Range, Range>({0, 264}, {0, 400}), {{100, 131}, {120, 264}}, {{7, 8}, {3, 260}}}) {
    const auto cut = [rows = rows, columns = columns](const Stored& whole) {
      return whole.slice(0, rows).slice(1, columns);
    };
    const Tensor right = cut(matrix).to_float32().to(at::kBFloat16).nan_to_num(7);
    EXPECT_TRUE(is_close(ops::to_bfloat16(cut(moved)).cpu().nan_to_num(7), right, kExact));
  }
  expect_launches({kernels::cuda::Dequantize::kName}, [&] { ops::to_bfloat16(moved); });
}

TEST(DecodeNibbles, GivesTheReferencesValuesOfAnyPart) {
  for (const Stored& matrix : every_kind_of_nibbles(40)) {
    const Stored moved = on_gpu(matrix);
    for (const auto& [rows, columns] :
         {std::pair<Range, Range>({0, 40}, {0, 96}), {{3, 37}, {32, 72}}, {{9, 20}, {5, 91}}}) {
      const Tensor right = matrix.slice(0, rows).slice(1, columns).to_float32().to(at::kBFloat16);
      EXPECT_TRUE(is_close(ops::to_bfloat16(moved.slice(0, rows).slice(1, columns)).cpu(), right, kExact));
    }
    expect_launches({kernels::cuda::DecodeNibbles::kName}, [&] { ops::to_bfloat16(moved); });
  }
}

// The inputs are x, A and B, and then W if it trains.
void expect_like_reference(
    const Shape& x, const std::function<Tensor(const ops::Backend&, const Tensor&, const ops::Weight&)>& matmul) {
  constexpr int64_t kOutputs = 288;  // 4 heads of 72
  const Tensor matrix = at::randn({kOutputs, 160});
  for (const Stored& base : {quantize(matrix, {128, 128}), Stored(matrix.to(at::kBFloat16)), Stored(matrix)}) {
    SCOPED_TRACE(base.values.scalar_type());
    const Stored frozen = on_gpu(base);
    Tensors inputs{gpu_noise(x), to_gpu(at::randn({6, 160})), to_gpu(at::randn({kOutputs, 6}))};
    if (base.values.scalar_type() == at::kFloat) inputs.push_back(frozen.values);
    const auto adapted = [&](const ops::Backend& backend, const Tensors& in) {
      return matmul(backend, in[0], {in.size() > 3 ? Stored(in[3]) : frozen, in[1], in[2], 0.5});
    };
    EXPECT_LT(ops::error_against_reference(adapted, inputs), 0x1p-7);
  }
}

TEST(Matmuls, ProjectWithAdapters) {
  expect_like_reference({37, 160}, [](const ops::Backend& backend, const Tensor& x, const ops::Weight& weight) {
    return ops::linear(backend, x, weight);
  });
  expect_like_reference({37, 160}, [](const ops::Backend& backend, const Tensor& x, const ops::Weight& weight) {
    return ops::linear(backend, x, weight, at::kFloat);
  });
}

TEST(Matmuls, AbsorbAndExpandByHead) {
  expect_like_reference({37, 4, 40}, [](const ops::Backend& backend, const Tensor& x, const ops::Weight& weight) {
    return ops::absorb(backend, x, weight, {0, 40});
  });
  expect_like_reference({37, 4, 160}, [](const ops::Backend& backend, const Tensor& x, const ops::Weight& weight) {
    return ops::expand(backend, x, weight, {40, 72});
  });
}

TEST(Matmuls, TakeGroupsOfAnySize) {
  expect_like_reference({37, 160}, [](const ops::Backend& backend, const Tensor& x, const ops::Weight& weight) {
    return ops::grouped_linear(backend, x, {weight, weight, weight}, {30, 0, 7});
  });
  expect_like_reference({36, 160}, [](const ops::Backend& backend, const Tensor& x, const ops::Weight& weight) {
    return ops::grouped_linear(backend, x, {weight, weight}, {18, 18});
  });
}

TEST(Matmuls, ShareAnInputWithAndWithoutAdapters) {
  expect_like_reference({37, 160}, [](const ops::Backend& backend, const Tensor& x, const ops::Weight& weight) {
    const ops::Weight narrower{weight.base.slice(0, {8, 72}), rows_of(weight.a, {1, 4}) * 2,
                               rows_of(weight.b, {8, 72}).narrow(1, 0, 3) * 1, 3};
    return at::cat(ops::linear_together(backend, x, {weight, {weight.base}, narrower}), 1);
  });
}

TEST(Matmuls, ScoreTheHeadInChunks) {
  const Tensor targets = to_gpu(at::randint(288, {37}));
  expect_like_reference({37, 160}, [&](const ops::Backend& backend, const Tensor& x, const ops::Weight& weight) {
    const ops::Weight tame{weight.base, weight.a * 0.1, weight.b * 0.1, weight.scale};
    return ops::head_loss(backend, x * 0.125, tame, {targets}, {}, 10 * 288).loss;
  });
}

TEST(Matmuls, WeighTheHeadsRowsAtATemperature) {
  const Tensor factors = to_gpu(at::randn({37}));
  const ops::HeadTargets targets{to_gpu(at::randint(288, {37})), 1.5,
                                 [&](const Tensor&, Range rows) { return rows_of(factors, rows); }};
  expect_like_reference({37, 160}, [&](const ops::Backend& backend, const Tensor& x, const ops::Weight& weight) {
    const ops::Weight tame{weight.base, weight.a * 0.1, weight.b * 0.1, weight.scale};
    return ops::head_loss(backend, x * 0.125, tame, targets, {}, 10 * 288).loss;
  });
}

TEST(Matmuls, RoundFactorsOnceUntilTheirCacheIsCleared) {
  const ops::Weight weight{gpu_noise({16, 16}), to_gpu(at::randn({4, 16})), to_gpu(at::randn({16, 4}))};
  const Tensor x = gpu_noise({3, 16});
  const Tensor before = ops::linear(kBFloat16Kernels, x, weight);
  ops::FactorCache cache;
  const ops::Backend caching{ops::Kernels::kFast, at::kBFloat16, &cache};
  ops::linear(caching, x, weight);
  weight.b.mul_(2);
  EXPECT_TRUE(ops::linear(caching, x, weight).equal(before));
  cache.clear();
  EXPECT_FALSE(ops::linear(caching, x, weight).equal(before));
}

struct Stacks {
  at::ScalarType type;
  int64_t outer;  // of one member
  int64_t inner;
  int64_t rank;
  std::vector<int64_t> counts;
  std::optional<size_t> plain{};  // the stack that has no adapter
};

// Idle members hold NaN.
Stored stack_of(const Stacks& sizes) {
  Tensors values;
  Tensors scales;
  for (const int64_t count : sizes.counts) {
    const Tensor matrix = at::randn({sizes.outer, sizes.inner}) * (count > 0 ? 1 : NAN);
    const Stored member = sizes.type == at::kFloat8_e4m3fn ? quantize(matrix, {32, 32}) : matrix.to(sizes.type);
    values.push_back(member.values);
    if (!member.is_plain()) scales.push_back(member.scales);
  }
  return on_gpu(scales.empty() ? at::cat(values) : Stored::float8_blocks(at::cat(values), at::cat(scales), {32, 32}));
}

Tensor by_members(const Tensor& x, const std::vector<ops::Weight>& stacks, const std::vector<int64_t>& counts) {
  const int64_t count = std::ssize(counts);
  const Tensors rows = x.to(at::kDouble).split_with_sizes(counts);
  Tensors columns;
  for (const ops::Weight& stack : stacks) {
    Tensors parts;
    for (int64_t member = 0; member < count; ++member) {
      if (counts[member] == 0) continue;
      const auto own = [&](const Stored& all) { return all.member(member, count).to_float32().to(at::kDouble); };
      const Tensor matrix =
          stack.adapted() ? own(stack.base) + stack.scale * own(stack.b).mm(own(stack.a)) : own(stack.base);
      parts.push_back(rows[member].mm(matrix.t()));
    }
    columns.push_back(at::cat(parts));
  }
  return at::cat(columns, 1).to(at::kBFloat16);
}

// Two stacks of one input, in slabs of two members, against float64 member by member. Float32 ones train.
void expect_like_members(const Stacks& sizes) {
  SCOPED_TRACE(
      concat(sizes.type, " ", sizes.outer, " x ", sizes.inner, ", rank ", sizes.rank, ", ", join(sizes.counts)));
  const int64_t count = std::ssize(sizes.counts);
  const std::array bases{stack_of(sizes), stack_of(sizes)};
  Tensors inputs{gpu_noise({c10::sum_integers(sizes.counts), sizes.inner})};
  for (const Stored& base : bases) {
    inputs.insert(inputs.end(), {to_gpu(at::randn({count * sizes.rank, sizes.inner})),
                                 to_gpu(at::randn({count * sizes.outer, sizes.rank})) * 0.2,
                                 sizes.type == at::kFloat ? base.values : to_gpu(at::zeros({1}))});
  }
  const auto stacks_of = [&](const Tensors& in) {
    std::vector<ops::Weight> stacks;
    for (size_t index = 0; index < bases.size(); ++index) {
      ops::Weight& stack = stacks.emplace_back(sizes.type == at::kFloat ? Stored(in[3 * index + 3]) : bases.at(index));
      if (sizes.rank > 0 && sizes.plain != index) {
        stack = {stack.base, in[3 * index + 1], in[3 * index + 2], 0.5 + static_cast<double>(index)};
      }
    }
    return stacks;
  };
  const int64_t slab_bytes = 8 * sizes.outer * sizes.inner;
  const auto stacked = [&](const ops::Backend& backend, const Tensors& in) {
    if (!backend.uses_gpu_kernel(in[0])) return by_members(in[0], stacks_of(in), sizes.counts);
    return at::cat(
        ops::stacked_linear_on_gpu(backend, in[0], stacks_of(in), sizes.counts, ops::Result::kRead, slab_bytes), 1);
  };
  EXPECT_LT(ops::error_against_reference(stacked, inputs), 0x1p-7);
}

TEST(Stacks, MatchTheirMembersOneByOne) {
  for (const at::ScalarType type : {at::kFloat8_e4m3fn, at::kBFloat16, at::kHalf, at::kFloat}) {
    for (const int64_t rank : {0, 3, 8}) {
      expect_like_members({type, 40, 72, rank, {5, 1, 9, 3, 2}});
      expect_like_members({type, 40, 72, rank, {0, 7, 0, 0, 1, 4, 0, 11, 0}});
    }
    for (const size_t plain : {0, 1}) expect_like_members({type, 40, 72, 8, {5, 1, 9}, plain});
    expect_like_members({type, 20, 36, 3, {5, 0, 9}});  // widths that LibTorch's grouped matmul refuses
  }
}

TEST(Stacks, WidenInOneLaunchWithoutAWait) {
  const Stacks sizes{at::kFloat8_e4m3fn, 40, 72, 0, {5, 0, 9, 3}};
  const ops::Weight stack{stack_of(sizes)};
  const Tensor x = gpu_noise({17, 72});
  const auto work = [&] { ops::stacked_linear(kBFloat16Kernels, x, {stack}, sizes.counts); };
  expect_launches({kernels::cuda::Dequantize::kName}, work);
  const int64_t before = launches_of(kernels::cuda::Dequantize::kName);
  work();
  EXPECT_EQ(launches_of(kernels::cuda::Dequantize::kName), before + 1);
}

// A run's slabs follow the memory that is free, and its bits must not.
TEST(Stacks, GiveTheSameBitsInSlabsOfAnySize) {
  const Stacks sizes{at::kFloat8_e4m3fn, 256, 384, 0, {150, 0, 9, 300, 77}};
  const Stored base = stack_of(sizes);
  const Tensors inputs{gpu_noise({536, 384}), to_gpu(at::randn({40, 384})), to_gpu(at::randn({1280, 8}))};
  const auto in_slabs_of = [&](int64_t bytes) {
    const Operation product = [&](const ops::Backend& backend, const Tensors& in) {
      return ops::stacked_linear_on_gpu(backend, in[0], {{base, in[1], in[2]}}, sizes.counts, ops::Result::kRead, bytes)
          .front();
    };
    return output_and_gradients(kBFloat16Kernels, product, inputs);
  };
  const Tensors whole = in_slabs_of(ops::kLeastSlabBytes);
  const Tensors apart = in_slabs_of(1);
  for (size_t index = 0; index < whole.size(); ++index) EXPECT_TRUE(apart[index].equal(whole[index])) << index;
}

TEST(Stacks, GiveZeroGradientsWithoutRows) {
  const Stacks sizes{at::kFloat, 8, 16, 2, {0, 0}};
  const Tensors inputs{to_gpu(at::zeros({0, 16}, at::kBFloat16)), stack_of(sizes).values, to_gpu(at::ones({4, 16})),
                       to_gpu(at::ones({16, 2}))};
  for (const Tensor& input : inputs) input.requires_grad_();
  const Tensor out =
      ops::stacked_linear(kBFloat16Kernels, inputs[0], {{inputs[1], inputs[2], inputs[3]}}, sizes.counts).front();
  for (const Tensor& gradient : gradients_of(out, at::ones_like(out), inputs)) {
    EXPECT_FALSE(gradient.any().item<bool>());
  }
}

}  // namespace
}  // namespace gloam::test
