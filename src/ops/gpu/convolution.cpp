#include "ops/convolution.h"
#include "ops/gpu/rows.h"
#include "ops/gpu/rowwise.h"
#include "parallel/differentiable.h"

namespace gloam::ops {
namespace {

cuda::Convolution convolution_problem(const Tensor& x, const Tensor& sources, const Tensor& filter, const Tensor& out) {
  return {extent_of(out), sources.size(1), any_rows(x), device_data<int64_t>(sources), device_data<float>(filter),
          any_rows(out)};
}

// [rows, taps]: the token that reads each row at each tap, or -1.
std::vector<int64_t> readers_of(const Tensor& sources, int64_t rows) {
  const int64_t taps = sources.size(1);
  const std::vector<int64_t> listed = to_vector(sources);
  std::vector<int64_t> readers(rows * taps, -1);
  for (int64_t token = 0; token < std::ssize(listed) / taps; ++token) {
    for (int64_t tap = 0; tap < taps; ++tap) {
      const int64_t source = listed[token * taps + tap];
      if (source < 0) continue;
      require(std::exchange(readers[source * taps + tap], token) < 0, "short_convolution: row ", source,
              " is the source of two tokens at tap ", tap);
    }
  }
  return readers;
}

// saved: x, the sources on the device, and the filter
Tensors convolution_backward(const Tensors& saved, const Tensor& gradient, const Tensor& sources, bool wants_filter) {
  const Tensor& x = saved[0];
  const Tensor& filter = saved[2];
  const Tensor incoming = aligned_rows(gradient);
  const Tensor to_sums = at::empty(incoming.sizes(), filter.options());
  const Tensor parts =
      at::empty({ceil_div(incoming.size(0), cuda::kStripRows), filter.size(0), filter.size(1)}, filter.options());
  gpu()->launch(cuda::ConvolutionBackward{convolution_problem(x, saved[1], filter, incoming), any_rows(to_sums),
                                          device_data<float>(parts)});
  const Tensor readers = index_tensor(readers_of(sources, x.size(0)), x.device()).view({x.size(0), sources.size(1)});
  const Tensor to_x = empty_rows_like(x);
  gpu()->launch(cuda::ConvolutionTransposed{convolution_problem(to_sums, readers, filter, to_x)});
  return {to_x, wants_filter ? parts.sum(0) : Tensor()};
}

}  // namespace

std::optional<Tensor> gpu_convolution(const Tensor& x, const Tensor& sources, const Tensor& filter) {
  const int64_t taps = sources.size(1);
  const auto error = [&] {
    const Tensor causal = (at::arange(kProofRows).unsqueeze(1) + at::arange(1 - taps, 1)).clamp_min(-1);
    return error_against_reference(
        [&](const Backend& backend, const Tensors& in) {
          return short_convolution(backend, in[0], causal, in[1], in[2]);
        },
        {rows_of_noise(x, 1), proof_noise({x.size(1), taps}, at::kFloat, 2), proof_noise({x.size(1)}, at::kFloat, 3)});
  };
  const std::string what = concat("a convolution of ", taps, " taps over ", x.size(1), " channels");
  if (!is_proven(cuda::Convolution{extent_of(x), taps}, what, error)) return {};

  return differentiable({x, filter}, [&](const Wanted& wanted) {
    const Tensors inputs{aligned_rows(x), upload(sources.contiguous(), x.device()), filter};
    const Tensor out = at::empty({sources.size(0), x.size(1)}, x.options());
    gpu()->launch(convolution_problem(inputs[0], inputs[1], filter, out));
    return Recorded{out, inputs, [sources, wanted](const Tensors& saved, const Tensor& gradient) {
                      return convolution_backward(saved, gradient, sources, wanted[1]);
                    }};
  });
}

}  // namespace gloam::ops
