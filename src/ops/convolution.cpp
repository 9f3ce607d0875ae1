#include "ops/convolution.h"

#include "base/error.h"
#include "kernels/cpu/convolution.h"
#include "ops/gpu/rowwise.h"
#include "ops/views.h"
#include "parallel/differentiable.h"

namespace gloam::ops {
namespace {

Tensor convolution_reference(const Tensor& x, const Tensor& sources, const Tensor& filter) {
  const Tensor padded = at::cat({at::zeros({1, x.size(1)}, filter.options()), x.to(at::kFloat)});
  const Tensor rows = upload(sources + 1, x.device());
  Tensor sum = filter[-1];
  for (int64_t tap = 0; tap < sources.size(1); ++tap) {
    sum = sum + padded.index_select(0, rows.select(1, tap)) * filter[tap];
  }
  return at::silu(sum).to(x.scalar_type());
}

// saved: x, sources and the filter
kernels::Convolution problem_view(const Tensors& saved, const Tensor& out) {
  return {matrix_view(saved[0]), saved[1].const_data_ptr<int64_t>(), matrix_view(saved[2]), matrix_view(out)};
}

}  // namespace

Tensor short_convolution(const Backend& backend, const Tensor& x, const Tensor& sources, const Tensor& weight,
                         const Tensor& bias) {
  require(x.dim() == 2 && sources.dim() == 2 && sources.is_cpu() &&
              weight.sizes().equals({x.size(1), sources.size(1)}) &&
              (sources.numel() == 0 || sources.max().item<int64_t>() < x.size(0)),
          "short_convolution: an input ", x.sizes(), ", sources ", sources.sizes(),
          " of its rows, listed on the host, and a weight ", weight.sizes(), " do not fit");
  const Tensor offsets = bias.defined() ? bias.to(at::kFloat) : at::zeros({x.size(1)}, float32_like(x));
  const Tensor filter = at::cat({weight.to(at::kFloat).t(), offsets.unsqueeze(0)}).contiguous();
  if (const auto out = backend.uses_gpu_kernel(x) ? gpu_convolution(x, sources, filter) : std::nullopt) return *out;
  if (!backend.uses_cpu_kernel(x)) return convolution_reference(x, sources, filter);

  return differentiable({x, filter}, [&](const Wanted& wanted) {
    const Tensors inputs{with_contiguous_rows(x), sources.contiguous(), filter};
    const Tensor out = at::empty({sources.size(0), x.size(1)}, x.options());
    kernels::convolve(problem_view(inputs, out));
    return Recorded{out, inputs, [wanted](const Tensors& saved, const Tensor& gradient) {
                      const Tensor incoming = with_contiguous_rows(gradient);
                      Tensors to{at::empty(saved[0].sizes(), saved[2].options()),
                                 wanted[1] ? at::zeros_like(saved[2]) : Tensor()};
                      kernels::convolve_backward(problem_view(saved, incoming), matrix_view(to[0]),
                                                 wanted[1] ? matrix_view(to[1]) : kernels::Matrix());
                      return to;
                    }};
  });
}

}  // namespace gloam::ops
