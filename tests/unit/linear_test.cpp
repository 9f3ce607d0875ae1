// The references here form W + scale * B A in float64 and leave the rest to autograd. They share no code with
// LoraMatmul, which kernels and references both go through.
#include "ops/linear.h"

#include "base/error.h"
#include "checks.h"
#include "inputs.h"

namespace gloam::test {
namespace {

constexpr double kScale = 1.5;

// The inputs of a matmul with one weight.
enum Input : uint8_t { kX, kBase, kA, kB };

Tensors adapted_inputs(const Tensor& x, int64_t outer, int64_t inner, int64_t rank) {
  return {x, noise({outer, inner}, x.scalar_type()), noise({rank, inner}), noise({outer, rank})};
}

ops::Weight weight_of(const Tensors& inputs) { return {inputs[kBase], inputs[kA], inputs[kB], kScale}; }
Tensor merged(const Tensors& inputs) { return inputs[kBase] + kScale * inputs[kB].mm(inputs[kA]); }

Tensor linear(const ops::Backend& backend, const Tensors& inputs) {
  return ops::linear(backend, inputs[kX], weight_of(inputs));
}

GLOAM_SUITE_FOR_EACH_TYPE(LinearKernel);

TEST_P(LinearKernel, MatchesAutograd) {
  for (const int64_t tokens : {0, 1, 7, 300}) {
    SCOPED_TRACE(concat(tokens, " tokens"));
    expect_matches_float64(
        linear, [](const Tensors& in) { return in[kX].mm(merged(in).t()); },
        adapted_inputs(noise({tokens, 70}, type()), 290, 70, 5));
  }
}

TEST_P(LinearKernel, MatchesAutogradWithoutAnAdapter) {
  expect_matches_float64([](const ops::Backend& backend,
                            const Tensors& in) { return ops::linear(backend, in[kX], {in[kBase]}, at::kFloat); },
                         [](const Tensors& in) { return in[kX].mm(in[kBase].t()); },
                         {noise({33, 70}, type()), noise({45, 70}, type())});
}

TEST_P(LinearKernel, TrainsAnAdapterOverAFrozenFloat8Base) {
  const Stored base = quantize(at::randn({150, 70}), {32, 32});
  expect_matches_float64(
      [&](const ops::Backend& backend, const Tensors& in) {
        return ops::linear(backend, in[0], {base, in[1], in[2], kScale});
      },
      [&](const Tensors& in) { return in[0].mm((base.to_float32() + kScale * in[2].mm(in[1])).t()); },
      {noise({33, 70}, type()), noise({4, 70}), noise({150, 4})});
}

TEST_P(LinearKernel, GivesTheSameBitsOnAnyThreads) {
  expect_same_bits_on_any_threads(linear, adapted_inputs(noise({500, 300}, type()), 290, 300, 16));
}

TEST_P(LinearKernel, GroupsIdleUnadaptedAndUnequalExperts) {
  const std::vector<int64_t> counts{0, 17, 1, 0, 110, 6};
  const std::vector<int64_t> ranks{4, 8, 2, 0, 3, 0};
  Tensors inputs{noise({134, 40}, type())};
  for (const int64_t rank : ranks) {
    inputs.insert(inputs.end(), {noise({50, 40}, type()), noise({rank, 40}), noise({50, rank})});
  }
  const auto expert = [&](const Tensors& in, size_t index) {
    const double scale = 0.5 + static_cast<double>(index);
    const Tensor* own = &in[3 * index];
    return ranks[index] == 0 ? ops::Weight{own[kBase]} : ops::Weight{own[kBase], own[kA], own[kB], scale};
  };
  const Operation grouped = [&](const ops::Backend& backend, const Tensors& in) {
    std::vector<ops::Weight> weights;
    weights.reserve(counts.size());
    for (size_t index = 0; index < counts.size(); ++index) weights.push_back(expert(in, index));
    return ops::grouped_linear(backend, in[kX], weights, counts);
  };
  const Function one_by_one = [&](const Tensors& in) {
    Tensors parts = in[kX].split_with_sizes(counts);
    for (size_t index = 0; index < counts.size(); ++index) {
      const auto [base, a, b, scale] = expert(in, index);
      parts[index] = parts[index].mm((a.defined() ? base.values + scale * b.mm(a) : base.values).t());
    }
    return at::cat(parts);
  };
  expect_matches_float64(grouped, one_by_one, inputs);
  expect_same_bits_on_any_threads(grouped, inputs);
}

// MLA's up-projection: for each head, rows that make its key and then rows that make its value.
constexpr int64_t kTokens = 37;
constexpr int64_t kHeads = 3;
constexpr int64_t kLatent = 40;
constexpr Range kKeyRows{0, 24};
constexpr Range kValueRows{24, 44};

Tensors up_projection_inputs(int64_t width, at::ScalarType type) {
  return adapted_inputs(noise({kTokens, kHeads, width}, type), kHeads * kValueRows.end, kLatent, 4);
}

Tensor head_rows(const Tensor& matrix, Range rows) { return slice_of(matrix.unflatten(0, {kHeads, -1}), 1, rows); }

Tensor absorb_keys(const ops::Backend& backend, const Tensors& in) {
  return ops::absorb(backend, in[kX], weight_of(in), kKeyRows);
}
Tensor expand_values(const ops::Backend& backend, const Tensors& in) {
  return ops::expand(backend, in[kX], weight_of(in), kValueRows);
}
Tensor plain_keys(const Tensors& in) { return at::einsum("thr,hrl->thl", {in[kX], head_rows(merged(in), kKeyRows)}); }
Tensor plain_values(const Tensors& in) {
  return at::einsum("thl,hrl->thr", {in[kX], head_rows(merged(in), kValueRows)});
}

// The two in a row, as around attention, where one weight collects gradients from both.
Tensor absorb_then_expand(const ops::Backend& backend, const Tensors& in) {
  return ops::expand(backend, absorb_keys(backend, in), weight_of(in), kValueRows);
}

GLOAM_SUITE_FOR_EACH_TYPE(AbsorbedKernel);

TEST_P(AbsorbedKernel, MatchesAutograd) {
  expect_matches_float64(absorb_keys, plain_keys, up_projection_inputs(kKeyRows.size(), type()));
  expect_matches_float64(expand_values, plain_values, up_projection_inputs(kLatent, type()));
}

TEST_P(AbsorbedKernel, GivesTheSameBitsOnAnyThreads) {
  expect_same_bits_on_any_threads(absorb_then_expand, up_projection_inputs(kKeyRows.size(), type()));
}

TEST_P(AbsorbedKernel, TrainsKeyAndValueRowsOfBAndThenA) {
  const Tensors inputs = up_projection_inputs(kKeyRows.size(), type());
  inputs[kB].zero_();
  const Tensors fresh = output_and_gradients(kFloat32Kernels, absorb_then_expand, inputs);
  EXPECT_TRUE(head_rows(fresh[1 + kB], kKeyRows).all().item<bool>());
  EXPECT_TRUE(head_rows(fresh[1 + kB], kValueRows).all().item<bool>());
  EXPECT_FALSE(fresh[1 + kA].any().item<bool>());

  inputs[kB].sub_(fresh[1 + kB], 1e-4);
  EXPECT_TRUE(output_and_gradients(kFloat32Kernels, absorb_then_expand, inputs)[1 + kA].all().item<bool>());
}

TEST_P(AbsorbedKernel, GivesTheBaseWithAFreshAdapter) {
  const Tensors inputs = up_projection_inputs(kKeyRows.size(), type());
  inputs[kB].zero_();
  const ops::Weight base{inputs[kBase]};
  const Tensor expected =
      ops::expand(kFloat32Kernels, ops::absorb(kFloat32Kernels, inputs[kX], base, kKeyRows), base, kValueRows);
  EXPECT_TRUE(is_close(absorb_then_expand(kFloat32Kernels, inputs), expected, kExact));
}

// Rounding is monotonic, so an output that changes at all moves the way that the adapter pushes it.
void expect_faint_adapter_shows(const Operation& operation, const Function& reference, const Tensors& inputs) {
  inputs[kBase].copy_(inputs[kBase].sign() * (1 + at::rand(inputs[kBase].sizes())));  // half an ulp is 2^-8
  inputs[kB].mul_(0x1p-14);
  ASSERT_TRUE(merged(inputs).to(at::kBFloat16).equal(inputs[kBase])) << "merging would lose this adapter entirely";

  const Tensors base{inputs[kX], inputs[kBase], inputs[kA], at::zeros_like(inputs[kB])};
  const Tensor change =
      operation(kFloat32Kernels, inputs).to(at::kFloat) - operation(kFloat32Kernels, base).to(at::kFloat);
  const Tensor push = reference({inputs[kX].to(at::kFloat), at::zeros(inputs[kBase].sizes()), inputs[kA], inputs[kB]});
  EXPECT_TRUE((change * push >= 0).all().item<bool>());
  // On average the change equals the push. Some hundred outputs cross a rounding boundary, hence the wide margin.
  EXPECT_NEAR(((change * push).sum() / push.square().sum()).item<double>(), 1, 0.5);
}

TEST(FaintAdapterKernel, ChangesTheAbsorbedKeys) {
  expect_faint_adapter_shows(absorb_keys, plain_keys, up_projection_inputs(kKeyRows.size(), at::kBFloat16));
}

TEST(FaintAdapterKernel, ChangesTheValues) {
  expect_faint_adapter_shows(expand_values, plain_values, up_projection_inputs(kLatent, at::kBFloat16));
}

TEST(Linear, RefusesInputsThatDoNotFit) {
  const ops::Weight weight{at::ones({6, 4})};
  EXPECT_THROW(ops::linear(kFloat32Kernels, at::ones({2, 5}), weight), Error);
  EXPECT_THROW(ops::grouped_linear(kFloat32Kernels, at::ones({3, 4}), {weight, weight}, {1, 1}), Error);
  EXPECT_THROW(ops::absorb(kFloat32Kernels, at::ones({2, 4, 1}), weight, {0, 1}), Error);
  EXPECT_THROW(ops::expand(kFloat32Kernels, at::ones({2, 2, 4}), weight, {2, 4}), Error);
}

}  // namespace
}  // namespace gloam::test
