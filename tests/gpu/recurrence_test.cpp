#include "ops/recurrence.h"

#include "base/text.h"
#include "gpu/on_gpu.h"
#include "kernels/cuda/kda/problems.h"
#include "unit/inputs.h"

namespace gloam::test {
namespace {

namespace kda = kernels::cuda::kda;

struct HeadShape {
  int64_t heads;
  int64_t key_heads;
  int64_t key_width;
  int64_t value_width;
  bool delta;  // KDA has a decay for each channel and betas; Mamba has neither
};

constexpr HeadShape kGlm{2, 2, 128, 128, true};
constexpr HeadShape kOneHead{1, 1, 128, 128, true};

// A result passes through some five roundings to bfloat16 on its way, each of about 2^-9.
constexpr double kFewRoundings = 0x1p-7;

// Keys have unit length, as in the models. Channels forget at rates from `fastest` / 400 to `fastest`.
Tensors make_inputs(int64_t tokens, HeadShape shape, at::ScalarType type, double fastest = 1) {
  const Shape keys{tokens, shape.key_heads, shape.key_width};
  const Shape channels{shape.heads, shape.delta ? shape.key_width : 1};
  const Tensor log_decays = at::rand({tokens, channels[0], channels[1]}) * (at::rand(channels) * -6).exp() * -fastest;
  Tensors inputs{gpu_noise(keys, type), gpu_noise(keys, type, 1 / std::sqrt(shape.key_width)),
                 gpu_noise({tokens, shape.heads, shape.value_width}, type),
                 gpu_noise(log_decays.sizes().vec(), at::kFloat).copy_(log_decays)};
  if (shape.delta) inputs.push_back(gpu_noise({tokens, shape.heads, 1}, at::kFloat).sigmoid_());
  return inputs;
}

// The outputs, and after them the last state of every third run. It runs where its inputs are.
Operation recurrence(const ops::Runs& runs, HeadShape shape, bool keeps_states = true) {
  const Tensor on_cpu = at::randn({shape.key_width, shape.heads, shape.value_width});
  const Tensor on_gpu = to_gpu(on_cpu);
  std::vector<int64_t> kept;
  for (int64_t run = 0; keeps_states && run < std::ssize(runs); run += 3) kept.push_back(run);
  return [=](const ops::Backend& backend, const Tensors& in) {
    const ops::RecurrenceResult result =
        ops::recurrence(backend, {in[0], in[1], in[2], in[3], shape.delta ? in[4] : Tensor()}, runs,
                        {in[0].is_cpu() ? on_cpu : on_gpu, kept});
    return at::cat({result.out, result.states.flatten(0, 1)});
  };
}

Tensors on_cpu(const Tensors& tensors) {
  Tensors copies;
  for (const Tensor& tensor : tensors) copies.push_back(tensor.cpu());
  return copies;
}

Tensors token_by_token(const Operation& operation, const Tensors& inputs) {
  return output_and_gradients(kReferenceKernels, operation, on_cpu(inputs));
}

// Each row of each head is held to its own size, or a tenth of the usual one, so that no small row can hide.
void expect_few_roundings(const Tensors& actual, const Tensors& expected, double absolute = 0) {
  ASSERT_EQ(actual.size(), expected.size());
  for (size_t index = 0; index < actual.size(); ++index) {
    SCOPED_TRACE(concat("result ", index));
    ASSERT_EQ(actual[index].sizes(), expected[index].sizes());
    if (actual[index].numel() == 0) continue;
    const Tensor right = expected[index].to(at::kDouble);
    const Tensor errors = (actual[index].cpu().to(at::kDouble) - right).square().mean(2);
    const Tensor sizes = right.square().mean(2);
    const auto usual = sizes.mean().sqrt().item<double>();
    EXPECT_LE(errors.mean().sqrt().item<double>(), kFewRoundings * usual + absolute);
    // A row of one value is a sum of terms that may cancel.
    const Tensor allowed = sizes.sqrt().clamp_min(right.size(2) == 1 ? 2 * usual : usual / 10) * 3 * kFewRoundings;
    EXPECT_LE((errors.sqrt() / (allowed + absolute + 1e-30)).max().item<double>(), 1);
  }
}

void expect_matches_definition(const Operation& operation, const Tensors& inputs, double absolute = 0) {
  expect_few_roundings(output_and_gradients(kBFloat16Kernels, operation, inputs), token_by_token(operation, inputs),
                       absolute);
}

TEST(Kda, MatchesThePlainRecurrence) {
  for (const Packing& packing : awkward_packings(kda::kChunkTokens)) {
    SCOPED_TRACE(packing.name);
    expect_matches_definition(recurrence(packing.runs, kGlm), make_inputs(packing.queries(), kGlm, at::kBFloat16));
  }
}

// Context parallel doubles the values' width, and a run in bfloat16 may hand over float32.
TEST(Kda, TakesOtherValueWidthsAndTypes) {
  const Packing packing = end_of_sample(200, 70);
  for (const auto& [width, type] : {std::pair{64, at::kFloat}, {256, at::kBFloat16}}) {
    const HeadShape shape{1, 1, 128, width, true};
    expect_matches_definition(recurrence(packing.runs, shape), make_inputs(packing.queries(), shape, type));
  }
}

TEST(Kda, TakesRowsThatAreNotAligned) {
  const Packing packing = whole_samples({20});
  Tensors inputs = make_inputs(packing.queries(), kOneHead, at::kBFloat16);
  for (Tensor& input : inputs) input = at::constant_pad_nd(input, {1, 0}).slice(2, 1);
  expect_matches_definition(recurrence(packing.runs, kOneHead), inputs);
}

// Over a chunk these decays reach exp(-320) and exp(-2560). Under the first, the decays' gradient is a hundredth of
// the others, and must still be right. Under the second, all that is left of it is float32's rounding.
TEST(Kda, StaysRightUnderTheStrongestDecay) {
  const Packing packing = whole_samples({100});
  Tensors inputs = make_inputs(packing.queries(), kOneHead, at::kBFloat16);
  inputs[3].fill_(-5);
  expect_matches_definition(recurrence(packing.runs, kOneHead), inputs);
  inputs[3].fill_(-40);
  expect_matches_definition(recurrence(packing.runs, kOneHead), inputs, 1e-6);
}

// Keys that share a direction make each write undo much of the one before, which is the hard case for the solve.
TEST(Kda, SolvesForSimilarKeysThatNeverDecay) {
  const Packing packing = whole_samples({150});
  Tensors inputs = make_inputs(packing.queries(), kOneHead, at::kBFloat16, 0);
  inputs[1] = (inputs[1] + inputs[1][0]) * 0.7;
  inputs[4] = (inputs[4] * 2).clamp_max(1);
  inputs[4][7].zero_();
  expect_matches_definition(recurrence(packing.runs, kOneHead), inputs);
}

TEST(Kda, KeepsPackedSamplesApart) {
  const Packing packing = whole_samples({30, 5, 70});
  const Operation operation = recurrence(packing.runs, kOneHead, /*keeps_states=*/false);
  const Tensors inputs = make_inputs(packing.queries(), kOneHead, at::kBFloat16);
  const Tensors before = on_cpu(output_and_gradients(kBFloat16Kernels, operation, inputs));
  for (const Tensor& input : inputs) rows_of(input, packing.runs[1].rows).fill_(NAN);
  const Tensors after = on_cpu(output_and_gradients(kBFloat16Kernels, operation, inputs));
  for (size_t index = 0; index < before.size(); ++index) {
    for (const Range rows : {packing.runs[0].rows, packing.runs[2].rows}) {
      EXPECT_TRUE(is_close(rows_of(after[index], rows), rows_of(before[index], rows), kExact));
    }
  }
}

TEST(Kda, RunsItsKernelsWithoutWaiting) {
  const Packing packing = whole_samples({9, 3});
  const Operation operation = recurrence(packing.runs, kOneHead);
  const Tensors inputs = make_inputs(packing.queries(), kOneHead, at::kBFloat16);
  expect_launches({kda::Prepare::kName, kda::Scan::kName, kda::ScanBackward::kName, kda::Gradients::kName},
                  [&] { output_and_gradients(kBFloat16Kernels, operation, inputs); });
}

TEST(Kda, MatchesItsReferenceOnLongSamples) {
  if (!on_real_card()) GTEST_SKIP() << "too large for the emulator";
  const HeadShape shape{64, 64, 128, 128, true};
  const Packing packing = whole_samples({3000, 77, 1019});
  const Operation operation = recurrence(packing.runs, shape);
  const Tensors inputs = make_inputs(packing.queries(), shape, at::kBFloat16);
  const Tensors found = on_cpu(output_and_gradients(kBFloat16Kernels, operation, inputs));
  const Tensors again = on_cpu(output_and_gradients(kBFloat16Kernels, operation, inputs));
  for (size_t index = 0; index < found.size(); ++index) EXPECT_TRUE(found[index].equal(again[index]));
  expect_few_roundings(found, on_cpu(output_and_gradients(kReferenceKernels, operation, inputs)));
}

TEST(KdaBarriers, AreAllNeeded) {
  const Packing packing = whole_samples({130});
  const Operation operation = recurrence(packing.runs, kOneHead);
  const Tensors inputs = make_inputs(packing.queries(), kOneHead, at::kBFloat16);
  expect_needs_every_barrier([&] { output_and_gradients(kBFloat16Kernels, operation, inputs); });
}

constexpr std::array<HeadShape, 3> kReferenceShapes = {
    {{3, 3, 21, 37, true}, {4, 2, 16, 24, false}, {3, 1, 5, 9, false}}};

TEST(RecurrenceByChunks, MatchesThePlainRecurrence) {
  std::vector<Packing> packings = awkward_packings(64);
  packings.push_back(whole_samples({5, 530, 9, 20}));
  for (const Packing& packing : packings) {
    for (const HeadShape shape : kReferenceShapes) {
      SCOPED_TRACE(concat(packing.name, ", keys of ", shape.key_width));
      const Operation operation = recurrence(packing.runs, shape);
      const Tensors inputs = make_inputs(packing.queries(), shape, at::kFloat);
      expect_close(on_cpu(output_and_gradients(kFloat32Kernels, operation, inputs)), token_by_token(operation, inputs));
    }
  }
}

TEST(RecurrenceByChunks, StaysExactUnderTheStrongestDecay) {
  const Packing packing = whole_samples({100});
  for (const HeadShape shape : kReferenceShapes) {
    const Operation operation = recurrence(packing.runs, shape);
    Tensors inputs = make_inputs(packing.queries(), shape, at::kFloat);
    for (const double decay : {5.0, 40.0}) {
      inputs[3].fill_(-decay);
      expect_close(on_cpu(output_and_gradients(kFloat32Kernels, operation, inputs)), token_by_token(operation, inputs));
    }
  }
}

TEST(RecurrenceByChunks, ServesWhatNoKernelFitsWithoutWaiting) {
  const Packing packing = whole_samples({9, 3, 80});
  const Operation operation = recurrence(packing.runs, kReferenceShapes[1]);
  const Tensors inputs = make_inputs(packing.queries(), kReferenceShapes[1], at::kBFloat16);
  expect_launches({}, [&] { output_and_gradients(kBFloat16Kernels, operation, inputs); });
  expect_close(on_cpu(output_and_gradients(kBFloat16Kernels, operation, inputs)), token_by_token(operation, inputs));
}

}  // namespace
}  // namespace gloam::test
