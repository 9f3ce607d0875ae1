#include "ops/rowwise.h"

#include "base/error.h"
#include "gpu/on_gpu.h"
#include "kernels/cuda/rowwise/problems.h"
#include "ops/convolution.h"
#include "ops/dispatch.h"
#include "ops/gpu/proof.h"
#include "ops/streams.h"

namespace gloam::test {
namespace {

namespace cuda = kernels::cuda;

GLOAM_SUITE_FOR_EACH_TYPE(RowwiseOnGpu);

void expect_kernels_match_reference(const Operation& operation, const Tensors& inputs,
                                    const std::vector<std::string_view>& problems) {
  expect_launches(problems, [&] { output_and_gradients(kBFloat16Kernels, operation, inputs); });
  expect_matches_reference(operation, inputs);
}

Tensor norm(const ops::Backend& backend, const Tensors& in) { return ops::rms_norm(backend, in[0], in[1], 1e-2); }

TEST_P(RowwiseOnGpu, RmsNorm) {
  for (const auto [rows, width] : {std::array<int64_t, 2>{70, 128}, {3, 8}, {5, 256}, {9, 512}, {2, 1032}, {3, 6144}}) {
    SCOPED_TRACE(width);
    expect_kernels_match_reference(
        norm, {gpu_noise({rows, width}, type()), gpu_noise({width}, at::kFloat)},
        {cuda::RmsNorm::kName, cuda::RmsNormBackward::kName, cuda::RmsNormWeightGradient::kName});
  }
  expect_matches_reference(norm, {gpu_noise({0, 128}, type()), gpu_noise({128}, type())});
  expect_matches_reference(norm, {gpu_noise({4, 129}, type()).slice(1, 1), gpu_noise({129}, at::kFloat).slice(0, 1)});
  expect_matches_reference(norm, {gpu_noise({4, 20}, type()), gpu_noise({20}, type())});
}

TEST(RmsNormBarriers, AreAllNeeded) {
  const Tensors inputs{gpu_noise({4, 2048}), gpu_noise({2048})};
  expect_needs_every_barrier([&] { output_and_gradients(kBFloat16Kernels, norm, inputs); });
}

// The limit of 1 is met exactly by some bfloat16 inputs, where the gradient must still pass.
TEST_P(RowwiseOnGpu, SwiGlu) {
  for (const double limit : {1.0, double{INFINITY}}) {
    const Operation gated = [&](const ops::Backend& backend, const Tensors& in) {
      return ops::swiglu(backend, in[0], in[1], in.size() > 2 ? in[2] : Tensor(), limit);
    };
    for (const auto [rows, width] : {std::array<int64_t, 2>{9, 2048}, {1, 24}}) {
      Tensors inputs{gpu_noise({rows, width}, type(), 2), gpu_noise({rows, width}, type())};
      expect_kernels_match_reference(gated, inputs, {cuda::SwiGlu::kName, cuda::SwiGluBackward::kName});
      inputs.push_back(gpu_noise({rows}, at::kFloat));
      expect_matches_reference(gated, inputs);
    }
    expect_matches_reference(gated,
                             {gpu_noise({0, 24}, type()), gpu_noise({0, 24}, type()), gpu_noise({0}, at::kFloat)});
    expect_matches_reference(gated, {gpu_noise({2, 24}, type(), 100), gpu_noise({2, 24}, type())});
  }
}

TEST_P(RowwiseOnGpu, Rotate) {
  for (const auto [width, first, pairs] : {std::array<int64_t, 3>{256, 192, 32}, {128, 0, 32}, {40, 8, 8}}) {
    const Tensor turns = gpu_noise({11, pairs}, at::kFloat, 3).contiguous();
    const ops::Angles angles{turns.cos(), turns.sin()};
    for (const ops::Pairing pairing : {ops::Pairing::kInterleaved, ops::Pairing::kHalves}) {
      expect_kernels_match_reference(
          [&](const ops::Backend& backend, const Tensors& in) {
            return ops::rope(backend, in[0], angles, first, pairing);
          },
          {gpu_noise({11, 3, width}, type())}, {cuda::Rotate::kName});
    }
  }
}

Operation convolution(const Tensor& sources) {
  return [=](const ops::Backend& backend, const Tensors& in) {
    return ops::short_convolution(backend, in[0], sources, in[1], in.size() > 2 ? in[2] : Tensor());
  };
}

TEST_P(RowwiseOnGpu, Convolution) {
  const std::vector<std::string_view> problems{cuda::Convolution::kName, cuda::ConvolutionBackward::kName,
                                               cuda::ConvolutionTransposed::kName};
  for (const auto [tokens, channels, taps] : {std::array<int64_t, 3>{70, 1040, 4}, {1, 8, 4}, {0, 16, 4}, {5, 16, 2}}) {
    Tensors by_tap;
    for (int64_t tap = 0; tap < taps; ++tap) {
      by_tap.push_back((at::randperm(tokens + 9).narrow(0, 0, tokens) - 6).clamp_min(-1));
    }
    const Operation convolve = convolution(at::stack(by_tap, 1));
    Tensors inputs{gpu_noise({tokens + 3, channels}, type()), gpu_noise({channels, taps}, at::kFloat)};
    expect_kernels_match_reference(convolve, inputs,
                                   tokens > 0 && taps == 4 ? problems : std::vector<std::string_view>());
    inputs.push_back(gpu_noise({channels}, at::kFloat));
    expect_matches_reference(convolve, inputs);
  }
}

TEST(ConvolutionOnGpu, RefusesARowThatTwoTokensReadAtOneTap) {
  const Tensors inputs{gpu_noise({2, 8}), gpu_noise({8, 4})};
  EXPECT_THROW(output_and_gradients(kBFloat16Kernels, convolution(at::zeros({2, 4}, at::kLong)), inputs), Error);
}

TEST_P(RowwiseOnGpu, MixStreams) {
  const Operation mix = [](const ops::Backend& backend, const Tensors& in) {
    return ops::Streams(backend, in[0]).mix(in.size() > 2 ? in[2] : Tensor(), in[1]);
  };
  const std::vector<std::string_view> problems{cuda::MixStreams::kName, cuda::MixStreamsBackward::kName};
  for (const auto [tokens, streams, width] :
       {std::array<int64_t, 3>{9, 4, 4096}, {5, 3, 264}, {1, 1, 8}, {0, 4, 16}, {3, 5, 16}, {3, 4, 20}}) {
    SCOPED_TRACE(width);
    const bool launches = tokens > 0 && streams <= cuda::kMostStreams && width % cuda::kOctet == 0;
    const Tensor stream = gpu_noise({tokens, streams, width}, type());
    for (const Tensors& inputs :
         {Tensors{stream, gpu_noise({tokens, 1, streams}, at::kFloat)},
          Tensors{stream, gpu_noise({tokens, streams, streams + 1}, at::kFloat), gpu_noise({tokens, width}, type())}}) {
      expect_kernels_match_reference(mix, inputs, launches ? problems : std::vector<std::string_view>());
    }
  }
}

TEST(SinkhornOnGpu, MatchesItsReferenceAlsoWithSharpLogits) {
  for (const auto [streams, iterations] : {std::array<int64_t, 2>{4, 20}, {3, 1}, {2, 5}}) {
    for (const double deviation : {1, 6}) {
      const Operation normalise = [iterations = iterations](const ops::Backend& backend, const Tensors& in) {
        return ops::sinkhorn(backend, in[0].softmax(1) + 1e-6, iterations, 1e-6);
      };
      const Tensors logits{gpu_noise({streams, streams, 70}, at::kFloat, deviation)};
      expect_launches({cuda::Sinkhorn::kName, cuda::SinkhornBackward::kName},
                      [&] { output_and_gradients(kBFloat16Kernels, normalise, logits); });
      EXPECT_LT(ops::error_against_reference(normalise, logits), 1e-4);
    }
  }
}

TEST_P(RowwiseOnGpu, Gate) {
  const std::vector<std::string_view> problems{cuda::Gate::kName, cuda::GateBackward::kName};
  const Tensor x = gpu_noise({9, 264}, at::kFloat, 2);
  expect_kernels_match_reference(
      [](const ops::Backend& backend, const Tensors& in) {
        return ops::gate(backend, {.x = in[0], .values = in[1]}, type());
      },
      {x, gpu_noise({9, 264}, type())}, problems);
  expect_kernels_match_reference(
      [](const ops::Backend& backend, const Tensors& in) {
        return ops::gate(backend, {in[0], in[1], in[2].exp(), -5}, type());
      },
      {x, gpu_noise({264}, at::kFloat), gpu_noise({264}, at::kFloat)}, problems);
}

TEST_P(RowwiseOnGpu, Dispatch) {
  for (const auto [tokens, width] : {std::array<int64_t, 2>{37, 264}, {1, 8}, {0, 8}}) {
    const Tensor experts = to_gpu(at::rand({tokens, 8}).argsort(int64_t{1}).narrow(1, 0, 3));
    const std::vector<std::string_view> problems{cuda::CopyToSlots::kName, cuda::SumOverSlots::kName};
    expect_kernels_match_reference(
        [&](const ops::Backend& backend, const Tensors& in) { return ops::Dispatch(backend, experts).collect(in[0]); },
        {gpu_noise({3 * tokens, width}, type())}, problems);
    expect_kernels_match_reference(
        [&](const ops::Backend& backend, const Tensors& in) { return ops::Dispatch(backend, experts).spread(in[0]); },
        {gpu_noise({tokens, width}, type())}, problems);
  }
}

}  // namespace
}  // namespace gloam::test
