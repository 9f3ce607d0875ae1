#include "ops/recurrence.h"

#include "base/text.h"
#include "checks.h"
#include "inputs.h"
#include "ops/convolution.h"
#include "ops/streams.h"

namespace gloam::test {
namespace {

struct HeadShape {
  int64_t heads;
  int64_t key_heads;
  int64_t key_width;
  int64_t value_width;
  bool delta;  // KDA has a decay for each channel and betas; Mamba has neither
};

constexpr std::array<HeadShape, 4> kShapes = {
    {{2, 2, 16, 16, true}, {3, 3, 21, 37, true}, {4, 2, 16, 24, false}, {3, 1, 5, 9, false}}};

// Keys have about unit length, as in the models. Longer ones would make the delta rule diverge.
Tensors make_inputs(int64_t tokens, HeadShape shape, at::ScalarType type, double strongest_decay) {
  const Shape keys{tokens, shape.key_heads, shape.key_width};
  Tensors inputs{noise(keys, type), noise(keys, type, 0.8 / std::sqrt(shape.key_width)),
                 noise({tokens, shape.heads, shape.value_width}, type),
                 at::rand({tokens, shape.heads, shape.delta ? shape.key_width : 1}) * -strongest_decay};
  if (shape.delta) inputs.push_back(at::rand({tokens, shape.heads, 1}));
  return inputs;
}

// The outputs, and after them the last state of every other run.
Operation recurrence(const ops::Runs& runs, HeadShape shape) {
  ops::RecurrenceEnds ends{at::randn({shape.key_width, shape.heads, shape.value_width})};
  for (int64_t run = 0; run < std::ssize(runs); run += 2) ends.kept_runs.push_back(run);
  return [=](const ops::Backend& backend, const Tensors& in) {
    const ops::RecurrenceResult result =
        ops::recurrence(backend, {in[0], in[1], in[2], in[3], shape.delta ? in[4] : Tensor()}, runs, ends);
    return at::cat({result.out, result.states.flatten(0, 1)});
  };
}

GLOAM_SUITE_FOR_EACH_TYPE(RecurrenceKernel);

TEST_P(RecurrenceKernel, MatchesThePlainRecurrence) {
  for (const Packing& packing : awkward_packings(32)) {
    for (const HeadShape shape : kShapes) {
      SCOPED_TRACE(concat(packing.name, ", keys of ", shape.key_width));
      expect_matches_reference(recurrence(packing.runs, shape), make_inputs(packing.queries(), shape, type(), 0.3));
    }
  }
}

// Over a chunk these decays reach exp(-160) and exp(-1280), far below what float32 holds.
TEST_P(RecurrenceKernel, StaysExactUnderTheStrongestDecay) {
  const Packing packing = whole_samples({100});
  for (const double decay : {5.0, 40.0}) {
    for (const HeadShape shape : kShapes) {
      Tensors inputs = make_inputs(packing.queries(), shape, type(), 0);
      inputs[3].fill_(-decay);
      expect_matches_reference(recurrence(packing.runs, shape), inputs);
    }
  }
}

TEST_P(RecurrenceKernel, GivesTheSameBitsOnAnyThreads) {
  const Packing packing = whole_samples({170, 33});
  for (const HeadShape shape : {kShapes[1], kShapes[2]}) {
    expect_same_bits_on_any_threads(recurrence(packing.runs, shape), make_inputs(packing.queries(), shape, type(), 1));
  }
}

TEST_P(RecurrenceKernel, OneTokenAtATimeMatchesWholeSamples) {
  constexpr int64_t kLength = 5;
  const Packing packing = whole_samples({kLength, kLength});
  for (const HeadShape shape : kShapes) {
    const Tensors in = make_inputs(packing.queries(), shape, type(), 0.3);
    const auto rows = [&](int64_t first, int64_t stride) {
      const auto of = [&](const Tensor& input) { return input.slice(0, first, input.size(0), stride); };
      return ops::RecurrenceInputs{of(in[0]), of(in[1]), of(in[2]), of(in[3]), shape.delta ? of(in[4]) : Tensor()};
    };
    const Tensor expected = ops::recurrence(kReferenceKernels, rows(0, 1), packing.runs).out;
    for (const ops::Backend& backend : {kFloat32Kernels, kReferenceKernels}) {
      const Tensor states = at::zeros({3, shape.heads, shape.key_width, shape.value_width});
      Tensors steps;
      for (int64_t position = 0; position < kLength; ++position) {
        steps.push_back(ops::recurrence_step(backend, rows(position, kLength), states, {2, 0}));
      }
      EXPECT_TRUE(is_close(at::stack(steps, 1).flatten(0, 1), expected, kFloat32Sums));
      EXPECT_FALSE(states[1].any().item<bool>());
    }
  }
}

TEST_P(RecurrenceKernel, ConvolutionMatchesItsReference) {
  for (const auto [tokens, channels, taps] : {std::array<int64_t, 3>{50, 300, 4}, {1, 7, 2}, {0, 16, 4}}) {
    const Tensor sources = at::randint(-1, tokens + 3, {tokens, taps}, at::kLong);
    const Operation convolve = [&](const ops::Backend& backend, const Tensors& in) {
      return ops::short_convolution(backend, in[0], sources, in[1], in.size() > 2 ? in[2] : Tensor());
    };
    expect_matches_reference(convolve, {noise({tokens + 3, channels}, type()), noise({channels, taps})});
    expect_matches_reference(convolve,
                             {noise({tokens + 3, channels}, type()), noise({channels, taps}), noise({channels})});
  }
}

TEST_P(RecurrenceKernel, StreamsMixAsInTheirReference) {
  const Operation mix = [](const ops::Backend& backend, const Tensors& in) {
    return ops::Streams(backend, in[0]).mix(in.size() > 2 ? in[2] : Tensor(), in[1]);
  };
  for (const auto [tokens, streams, width] : {std::array<int64_t, 3>{40, 4, 300}, {3, 7, 5}, {0, 4, 16}}) {
    expect_matches_reference(mix, {noise({tokens, streams, width}, type()), noise({tokens, 1, streams})});
    expect_matches_reference(mix, {noise({tokens, streams, width}, type()), noise({tokens, streams, streams + 1}),
                                   noise({tokens, width}, type())});
  }
}

// In float32, since the reference would round the gradient of each use by itself.
TEST(StreamsKernel, AllUsesAddToTheGradient) {
  const Operation connect = [](const ops::Backend& backend, const Tensors& in) {
    const ops::Streams streams(backend, in[0]);
    const Tensor scales = streams.mean_square() + streams.flat().select(1, 3);
    return streams.mix(streams.mix({}, in[1] * scales.view({-1, 1, 1})).squeeze(1), in[2]);
  };
  expect_matches_reference(connect, {noise({9, 4, 50}), noise({9, 1, 4}), noise({9, 4, 5})});
}

TEST(SinkhornKernel, MatchesItsReference) {
  for (const auto [streams, tokens, iterations] :
       {std::array<int64_t, 3>{4, 37, 20}, {3, 16, 1}, {5, 1, 3}, {4, 0, 20}}) {
    const Operation normalise = [count = iterations](const ops::Backend& backend, const Tensors& in) {
      return ops::sinkhorn(backend, in[0], count, 1e-6);
    };
    expect_matches_reference(normalise, {noise({streams, streams, tokens}).exp()});
  }
}

TEST(RecurrenceInProduction, MatchesThePlainRecurrenceAtGlmsHeadSize) {
  const HeadShape shape{4, 4, 128, 128, true};
  const Packing packing = whole_samples({600});
  expect_matches_reference(recurrence(packing.runs, shape), make_inputs(packing.queries(), shape, at::kFloat, 0.05));
}

}  // namespace
}  // namespace gloam::test
