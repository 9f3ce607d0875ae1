#include "ops/streams.h"

#include "base/error.h"
#include "kernels/cpu/sinkhorn.h"
#include "kernels/cpu/streams.h"
#include "ops/gpu/rowwise.h"
#include "ops/views.h"
#include "parallel/differentiable.h"

namespace gloam::ops {
namespace {

Tensor sinkhorn_on_cpu(const Tensor& matrices, int64_t normalisations, float epsilon) {
  const auto problem_of = [=](const Tensor& input) {
    return kernels::Sinkhorn{float_data(input), input.size(0), input.size(2), normalisations, epsilon};
  };
  return differentiable({matrices}, [&](const Wanted&) {
    const Tensor input = matrices.contiguous();
    const Tensor out = at::empty_like(input);
    kernels::sinkhorn(problem_of(input), float_data(out));
    return Recorded{out, {input}, [problem_of](const Tensors& saved, const Tensor& gradient) {
                      const Tensor incoming = gradient.contiguous();
                      const Tensor to = at::empty_like(saved[0]);
                      kernels::sinkhorn_backward(problem_of(saved[0]), float_data(incoming), float_data(to));
                      return Tensors{to};
                    }};
  });
}

}  // namespace

Tensor mix_streams(const Backend& backend, const Tensor& streams, const Tensor& extra, const Tensor& weights) {
  require(streams.dim() == 3 && weights.dim() == 3, "mix_streams: streams and weights must have three dimensions");
  const Tensor appended =
      extra.defined() ? extra.unsqueeze(1) : at::empty(resized(streams.sizes(), 1, 0), streams.options());
  require(appended.sizes().equals(resized(streams.sizes(), 1, appended.size(1))) &&
              weights.size(0) == streams.size(0) && weights.size(2) == streams.size(1) + appended.size(1) &&
              weights.scalar_type() == at::kFloat,
          "mix_streams: streams ", streams.sizes(), ", extra rows ", appended.sizes(), " and float32 weights ",
          weights.sizes(), " do not fit");
  if (const auto out = backend.uses_gpu_kernel(streams) ? gpu_mix_streams(streams, extra, weights) : std::nullopt) {
    return *out;
  }
  if (!backend.uses_cpu_kernel(streams)) {
    return weights.bmm(at::cat({streams, appended}, 1).to(at::kFloat)).to(streams.scalar_type());
  }

  return differentiable({streams, appended, weights}, [&](const Wanted&) {
    const Tensors inputs{with_contiguous_rows(streams), with_contiguous_rows(appended), weights.contiguous()};
    const Tensor out = at::empty(resized(streams.sizes(), 1, weights.size(1)), streams.options());
    kernels::mix_streams({heads_view(inputs[0]), heads_view(inputs[1])}, float_data(inputs[2]), heads_view(out));
    return Recorded{out, inputs, [](const Tensors& saved, const Tensor& gradient) {
                      const Tensor incoming = with_contiguous_rows(gradient);
                      Tensors to;
                      for (const Tensor& input : saved) to.push_back(at::empty(input.sizes(), input.options()));
                      kernels::mix_streams_backward({heads_view(saved[0]), heads_view(saved[1])}, float_data(saved[2]),
                                                    heads_view(incoming), {heads_view(to[0]), heads_view(to[1])},
                                                    float_data(to[2]));
                      return to;
                    }};
  });
}

Tensor sinkhorn(const Backend& backend, const Tensor& matrices, int64_t iterations, double epsilon) {
  if (const auto out = backend.uses_gpu_kernel(matrices) ? gpu_sinkhorn(matrices, iterations, epsilon) : std::nullopt) {
    return *out;
  }
  if (backend.uses_cpu_kernel(matrices)) {
    return sinkhorn_on_cpu(matrices, 2 * iterations - 1, static_cast<float>(epsilon));
  }
  Tensor scaled = matrices;
  for (int64_t index = 0; index < 2 * iterations - 1; ++index) {
    scaled = scaled / (scaled.sum(index % 2, /*keepdim=*/true) + epsilon);
  }
  return scaled;
}

}  // namespace gloam::ops
