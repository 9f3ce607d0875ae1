#include "ops/streams.h"
#include "ops/gpu/rows.h"
#include "ops/gpu/rowwise.h"
#include "parallel/differentiable.h"

namespace gloam::ops {
namespace {

// [tokens, streams, width], with each token's streams side by side.
Tensor aligned_streams(const Tensor& streams) { return aligned_rows(streams.flatten(1)).view(streams.sizes()); }

// saved: the streams, the extra rows and the weights
cuda::MixStreams streams_problem(const Tensors& saved, const Tensor& out) {
  const Tensor& streams = saved[0];
  return {.extent = {streams.size(0), streams.size(2)},
          .inputs = static_cast<int>(streams.size(1)),
          .outputs = static_cast<int>(saved[2].size(1)),
          .has_extra = saved[1].defined(),
          .streams = any_rows(streams),
          .extra = rows_if_any(saved[1]),
          .weights = device_data<float>(saved[2]),
          .out = rows_if_any(out)};
}

}  // namespace

std::optional<Tensor> gpu_mix_streams(const Tensor& streams, const Tensor& extra, const Tensor& weights) {
  const auto error = [&] {
    Tensors inputs{rows_of_noise(streams, 1), rows_of_noise(weights, 2)};
    if (extra.defined()) inputs.push_back(rows_of_noise(extra, 3));
    return error_against_reference(
        [](const Backend& backend, const Tensors& in) {
          return Streams(backend, in[0]).mix(in.size() > 2 ? in[2] : Tensor(), in[1]);
        },
        inputs);
  };
  const std::string what =
      concat("a mix of ", weights.size(2), " streams of ", streams.size(2), " channels into ", weights.size(1));
  if (!is_proven(streams_problem({streams, extra, weights}, {}), what, error)) return {};

  return differentiable({streams, extra, weights}, [&](const Wanted&) {
    const Tensors inputs{aligned_streams(streams), extra.defined() ? aligned_rows(extra) : extra, weights.contiguous()};
    const Tensor out = at::empty(resized(streams.sizes(), 1, weights.size(1)), streams.options());
    gpu()->launch(streams_problem(inputs, out));
    return Recorded{out, inputs, [](const Tensors& saved, const Tensor& gradient) {
                      const Tensor incoming = aligned_streams(gradient);
                      Tensors to = empty_gradients(saved);
                      gpu()->launch(cuda::MixStreamsBackward{streams_problem(saved, incoming), any_rows(to[0]),
                                                             rows_if_any(to[1]), device_data<float>(to[2])});
                      return to;
                    }};
  });
}

std::optional<Tensor> gpu_sinkhorn(const Tensor& matrices, int64_t iterations, double epsilon) {
  const int64_t streams = matrices.size(0);
  const cuda::Sinkhorn sizes{.tokens = matrices.size(2),
                             .streams = static_cast<int>(streams),
                             .normalisations = static_cast<int>(2 * iterations - 1),
                             .epsilon = static_cast<float>(epsilon)};
  const auto error = [&] {
    return error_against_reference(
        [&](const Backend& backend, const Tensors& in) { return sinkhorn(backend, in[0], iterations, epsilon); },
        {proof_noise({streams, streams, kProofRows}, at::kFloat, 1).exp()});
  };
  if (!is_proven(sizes, concat("Sinkhorn's iterations on ", counted(streams, "stream")), error)) return {};

  const auto with_results = [sizes](const Tensors& results) {
    cuda::Sinkhorn problem = sizes;
    problem.out = device_data<float>(results[0]);
    problem.divisors = device_data<float>(results[1]);
    return problem;
  };
  return differentiable({matrices}, [&](const Wanted&) {
    const Tensor input = matrices.contiguous();
    const Tensors results{empty_rows_like(input), input.new_empty({sizes.normalisations, streams, sizes.tokens})};
    cuda::Sinkhorn problem = with_results(results);
    problem.matrices = device_data<float>(input);
    gpu()->launch(problem);
    return Recorded{results[0], results, [with_results](const Tensors& saved, const Tensor& gradient) {
                      const Tensor incoming = gradient.contiguous();
                      const Tensor to = empty_rows_like(incoming);
                      gpu()->launch(cuda::SinkhornBackward{with_results(saved), device_data<float>(incoming),
                                                           device_data<float>(to)});
                      return Tensors{to};
                    }};
  });
}

}  // namespace gloam::ops
