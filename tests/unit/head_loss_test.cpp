#include "ops/head_loss.h"

#include "base/text.h"
#include "checks.h"
#include "inputs.h"

namespace gloam::test {
namespace {

constexpr double kScale = 2;
constexpr int64_t kHidden = 48;

enum Input : uint8_t { kX, kBase, kA, kB };

// The logits have a deviation of about 2.
Tensors head_inputs(int64_t rows, int64_t vocabulary, at::ScalarType type) {
  return {noise({rows, kHidden}, type), noise({vocabulary, kHidden}, type, 0.25), noise({4, kHidden}, at::kFloat, 0.2),
          noise({vocabulary, 4}, at::kFloat, 0.2)};
}

ops::Weight weight_of(const Tensors& in) { return {in[kBase], in[kA], in[kB], kScale}; }

Tensor plain_logprobs(const Tensors& in, const Tensor& targets) {
  const Tensor logits = in[kX].mm((in[kBase] + kScale * in[kB].mm(in[kA])).t());
  return logits.log_softmax(1).gather(1, targets.unsqueeze(1)).squeeze(1);
}

Operation fused_loss(const Tensor& targets, int64_t most_logits) {
  return [=](const ops::Backend& backend, const Tensors& in) {
    return ops::head_loss(backend, in[kX], weight_of(in), {targets}, {}, most_logits).loss;
  };
}

Function plain_loss(const Tensor& targets) {
  return [=](const Tensors& in) { return -plain_logprobs(in, targets).sum(); };
}

void expect_matches_cross_entropy(const Tensors& inputs, int64_t most_logits) {
  const Tensor targets = at::randint(inputs[kBase].size(0), {inputs[kX].size(0)}, at::kLong);
  expect_matches_float64(fused_loss(targets, most_logits), plain_loss(targets), inputs);
}

GLOAM_SUITE_FOR_EACH_TYPE(HeadLossKernel);

TEST_P(HeadLossKernel, MatchesCrossEntropyInAnyNumberOfChunks) {
  for (const int64_t most_logits : Shape{1, 3000, 1'000'000}) {
    SCOPED_TRACE(concat(most_logits, " logits at once"));
    expect_matches_cross_entropy(head_inputs(23, 301, type()), most_logits);
  }
}

// Each row's weight is its probability times a factor of its own, and counts as a constant.
TEST_P(HeadLossKernel, WeighsRowsByTheirLogprobsAtATemperature) {
  constexpr double kTemperature = 0.7;
  const Tensor ids = at::randint(301, {23}, at::kLong);
  const Tensor factors = at::randn({23});
  const ops::HeadTargets targets{
      ids, kTemperature, [&](const Tensor& logprobs, Range rows) { return logprobs.exp() * rows_of(factors, rows); }};
  expect_matches_float64(
      [&](const ops::Backend& backend, const Tensors& in) {
        return ops::head_loss(backend, in[kX], weight_of(in), targets, {}, 3000).loss;
      },
      [&](const Tensors& in) {
        const Tensor logprobs = plain_logprobs({in[kX] / kTemperature, in[kBase], in[kA], in[kB]}, ids);
        return -(logprobs.detach().exp() * factors * logprobs).sum();
      },
      head_inputs(23, 301, type()));
}

TEST_P(HeadLossKernel, AddsNothingForNoRows) { expect_matches_cross_entropy(head_inputs(0, 301, type()), 3000); }

TEST_P(HeadLossKernel, ScoresEachRowWithoutGradients) {
  const Tensors inputs = head_inputs(5, 3, type());  // fewer logits than a vector holds
  const Tensor targets = index_tensor({0, 2, 1, 2, 0});
  const ops::HeadLoss result = ops::head_loss(kFloat32Kernels, inputs[kX], weight_of(inputs), {targets}, {}, 6);
  EXPECT_TRUE(is_close(result.logprobs, plain_logprobs(in_float64(inputs), targets), kFloat32Sums));
  EXPECT_FALSE(result.loss.requires_grad());
}

TEST_P(HeadLossKernel, PassesOnANaN) {
  const Tensors inputs = head_inputs(2, 301, type());
  inputs[kBase][200][0] = NAN;
  EXPECT_TRUE(
      ops::head_loss(kFloat32Kernels, inputs[kX], weight_of(inputs), {index_tensor({0, 1})}).loss.isnan().item<bool>());
}

TEST_P(HeadLossKernel, GivesTheSameBitsOnAnyThreads) {
  const Tensor targets = at::randint(2000, {250}, at::kLong);
  expect_same_bits_on_any_threads(fused_loss(targets, 200'000), head_inputs(250, 2000, type()));
}

GLOAM_SUITE_FOR_EACH_TYPE(HeadLossInProduction);

// The reference is no yardstick here. ATen adds all 154,880 terms of a gradient to one running sum, which the target's
// term dominates, and ends up 2^-13 off. The kernel adds them in blocks.
TEST_P(HeadLossInProduction, MatchesCrossEntropy) {
  constexpr int64_t kVocabulary = 154'880;
  const Tensors inputs = head_inputs(120, kVocabulary, type());
  const Tensor targets = at::randint(kVocabulary, {120}, at::kLong);
  expect_close(
      output_and_gradients(kFloat32Kernels, fused_loss(targets, ops::most_logits_at_once(kVocabulary, false)), inputs),
      output_and_gradients(plain_loss(targets), in_float64(inputs)));
}

}  // namespace
}  // namespace gloam::test
