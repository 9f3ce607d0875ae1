#include "ops/rowwise.h"

#include "base/text.h"
#include "checks.h"
#include "inputs.h"

namespace gloam::test {
namespace {

const std::vector<Shape> kShapes{{0, 8}, {1, 3}, {5, 16}, {130, 77}, {70, 1024}};

Tensor norm(const ops::Backend& backend, const Tensors& in) { return ops::rms_norm(backend, in[0], in[1], 1e-5); }
Tensor swiglu(const ops::Backend& backend, const Tensors& in) {
  return ops::swiglu(backend, in[0], in[1], in.size() > 2 ? in[2] : Tensor());
}

Operation rotation(int64_t tokens, int64_t pairs, int64_t first_channel, ops::Pairing pairing) {
  const Tensor angles = at::rand({tokens, pairs}) * 6;
  return [=](const ops::Backend& backend, const Tensors& in) {
    return ops::rope(backend, in[0], {angles.cos(), angles.sin()}, first_channel, pairing);
  };
}

GLOAM_SUITE_FOR_EACH_TYPE(RowwiseKernel);

TEST_P(RowwiseKernel, NormMatchesItsReference) {
  for (const Shape& shape : kShapes) {
    SCOPED_TRACE(join(shape));
    expect_matches_reference(norm, {noise(shape, type()), noise({shape[1]})});
    expect_matches_reference(norm, {noise(shape, type(), 1e-3), noise({shape[1]}, type())});  // epsilon dominates
  }
}

TEST_P(RowwiseKernel, SwigluMatchesItsReference) {
  for (const Shape& shape : kShapes) {
    SCOPED_TRACE(join(shape));
    expect_matches_reference(swiglu, {noise(shape, type(), 3), noise(shape, type())});
    // Gates of this size go past both ends of the exponential's range.
    expect_matches_reference(swiglu, {noise(shape, type(), 100), noise(shape, type()), noise({shape[0]})});
  }
}

TEST_P(RowwiseKernel, ClampedSwigluMatchesItsReference) {
  const Operation clamped = [](const ops::Backend& backend, const Tensors& in) {
    return ops::swiglu(backend, in[0], in[1], in[2], 1.7);
  };
  expect_matches_reference(clamped, {noise({9, 75}, type(), 3), noise({9, 75}, type(), 3), noise({9})});
}

TEST_P(RowwiseKernel, GateMatchesItsReference) {
  const Operation decay = [](const ops::Backend& backend, const Tensors& in) {
    return ops::gate(backend, {in[0], in[1], in[2], -5}, at::kFloat);
  };
  const Operation output = [](const ops::Backend& backend, const Tensors& in) {
    return ops::gate(backend, {.x = in[0], .values = in[1]}, in[1].scalar_type());
  };
  for (const Shape& shape : kShapes) {
    SCOPED_TRACE(join(shape));
    expect_matches_reference(decay, {noise(shape, at::kFloat, 3), noise({shape[1]}), at::rand({shape[1]}) + 0.5});
    expect_matches_reference(output, {noise(shape, type(), 3), noise(shape, type())});
  }
}

TEST_P(RowwiseKernel, RotationMatchesItsReference) {
  for (const ops::Pairing pairing : {ops::Pairing::kInterleaved, ops::Pairing::kHalves}) {
    for (const auto [tokens, width, first, pairs] :
         {std::array{9, 256, 192, 32}, {9, 64, 0, 32}, {1, 21, 3, 7}, {0, 8, 0, 4}}) {
      SCOPED_TRACE(concat(pairs, " pairs from channel ", first, " of ", width));
      expect_matches_reference(rotation(tokens, pairs, first, pairing), {noise({tokens, 3, width}, type())});
    }
  }
}

TEST_P(RowwiseKernel, AQuarterTurnSwapsEachPair) {
  const Tensor x = at::arange(5, type()).view({1, 1, 5});
  const ops::Angles quarter{at::zeros({1, 2}), at::ones({1, 2})};
  EXPECT_EQ(to_vector(ops::rope(kFloat32Kernels, x, quarter, 1, ops::Pairing::kInterleaved)), (Shape{0, -2, 1, -4, 3}));
  EXPECT_EQ(to_vector(ops::rope(kFloat32Kernels, x, quarter, 1, ops::Pairing::kHalves)), (Shape{0, -3, -4, 1, 2}));
}

TEST_P(RowwiseKernel, GivesTheSameBitsOnAnyThreads) {
  const Shape shape{6000, 360};
  expect_same_bits_on_any_threads(norm, {noise(shape, type()), noise({shape[1]})});
  expect_same_bits_on_any_threads(swiglu, {noise({500, 360}, type()), noise({500, 360}, type()), noise({500})});
  expect_same_bits_on_any_threads(rotation(500, 16, 8, ops::Pairing::kHalves), {noise({500, 9, 40}, type())});
}

}  // namespace
}  // namespace gloam::test
