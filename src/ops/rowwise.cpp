#include "ops/rowwise.h"

#include "base/error.h"
#include "kernels/cpu/rowwise.h"
#include "ops/gpu/rowwise.h"
#include "ops/views.h"
#include "parallel/differentiable.h"

namespace gloam::ops {
namespace {

Tensor empty_rows_like(const Tensor& x) { return at::empty(x.sizes(), x.options()); }

Tensor rms_norm_reference(const Tensor& x, const Tensor& weight, double epsilon) {
  const Tensor wide = x.to(at::kFloat);
  return (wide * (wide.square().mean(1, /*keepdim=*/true) + epsilon).rsqrt() * weight).to(x.scalar_type());
}

Tensor swiglu_reference(const Tensor& gate, const Tensor& up, const Tensor& factors, double limit) {
  const Tensor product = at::silu(gate.to(at::kFloat).clamp_max(limit)) * up.to(at::kFloat).clamp(-limit, limit);
  return (factors.defined() ? product * factors.unsqueeze(1) : product).to(gate.scalar_type());
}

Tensor rope_reference(const Tensor& x, const Angles& angles, int64_t first_channel, Pairing pairing) {
  const int64_t pairs = angles.cosines.size(1);
  const Tensors parts = x.tensor_split({first_channel, first_channel + 2 * pairs}, 2);
  const int64_t member = pairing == Pairing::kInterleaved ? 3 : 2;  // the dimension that runs within a pair
  const Tensors pair =
      parts[1].unflatten(2, member == 3 ? Shape{pairs, 2} : Shape{2, pairs}).to(at::kFloat).unbind(member);
  const Tensor cosines = angles.cosines.unsqueeze(1);
  const Tensor sines = angles.sines.unsqueeze(1);
  const Tensor turned = at::stack({pair[0] * cosines - pair[1] * sines, pair[1] * cosines + pair[0] * sines}, member);
  return at::cat({parts[0], turned.flatten(2).to(x.scalar_type()), parts[2]}, 2);
}

// inputs: x, the offsets, the rates and the values
kernels::Gate gate_view(const Tensors& inputs, double factor) {
  return {matrix_view(inputs[0]), float_data(inputs[1]), float_data(inputs[2]), static_cast<float>(factor),
          inputs[3].defined() ? matrix_view(inputs[3]) : kernels::Matrix()};
}

Tensors gate_backward(double factor, const Wanted& wanted, const Tensors& saved, const Tensor& gradient) {
  const Tensor incoming = with_contiguous_rows(gradient);
  Tensors to{empty_rows_like(saved[0]), {}, {}, saved[3].defined() ? empty_rows_like(saved[3]) : Tensor()};
  kernels::gate_backward(gate_view(saved, factor), matrix_view(incoming), matrix_view(to[0]),
                         to[3].defined() ? matrix_view(to[3]) : kernels::Matrix());
  if (wanted[1]) to[1] = to[0].sum(0, /*keepdim=*/false, at::kFloat);
  if (wanted[2]) {
    const Tensor x = saved[0].to(at::kFloat);
    to[2] = ((saved[1].defined() ? x + saved[1] : x) * to[0]).sum(0) / saved[2];
  }
  return to;
}

Tensor gate_on_cpu(const Gate& terms, at::ScalarType type) {
  Tensors inputs{terms.x, terms.offsets, terms.rates, terms.values};
  return differentiable(inputs, [&](const Wanted& wanted) {
    for (Tensor& input : inputs) input = input.defined() ? with_contiguous_rows(input) : input;
    const Tensor out = at::empty(terms.x.sizes(), terms.x.options().dtype(type));
    kernels::gate(gate_view(inputs, terms.factor), matrix_view(out));
    return Recorded{out, inputs, std::bind_front(gate_backward, terms.factor, wanted)};
  });
}

}  // namespace

Tensor rms_norm(const Backend& backend, const Tensor& x, const Tensor& weight, double epsilon) {
  require(x.dim() == 2 && weight.sizes().equals({x.size(1)}), "rms_norm: a weight of shape ", weight.sizes(),
          " does not fit an input of shape ", x.sizes());
  if (const auto out = backend.uses_gpu_kernel(x) ? gpu_rms_norm(x, weight, epsilon) : std::nullopt) return *out;
  if (!backend.uses_cpu_kernel(x)) return rms_norm_reference(x, weight, epsilon);

  return differentiable({x, weight}, [&](const Wanted& wanted) {
    const auto small = static_cast<float>(epsilon);
    const Tensor input = with_contiguous_rows(x);
    const Tensor gains = weight.to(at::kFloat).contiguous();
    const Tensor out = empty_rows_like(x);
    kernels::rms_norm(matrix_view(input), float_data(gains), small, matrix_view(out));
    return Recorded{out, {input, gains}, [small, wanted](const Tensors& saved, const Tensor& gradient) {
                      const Tensor incoming = with_contiguous_rows(gradient);
                      const Tensor to_input = empty_rows_like(incoming);
                      const Shape blocks{ceil_div(incoming.size(0), kernels::kNormBlockRows), incoming.size(1)};
                      const Tensor to_weight = wanted[1] ? at::empty(blocks, float32_like(incoming)) : Tensor();
                      kernels::rms_norm_backward(matrix_view(saved[0]), float_data(saved[1]), small,
                                                 matrix_view(incoming), matrix_view(to_input), float_data(to_weight));
                      return Tensors{to_input, wanted[1] ? to_weight.sum(0) : Tensor()};
                    }};
  });
}

Tensor swiglu(const Backend& backend, const Tensor& gate, const Tensor& up, const Tensor& factors, double limit) {
  require(
      gate.dim() == 2 && gate.sizes() == up.sizes() && (!factors.defined() || factors.sizes().equals({gate.size(0)})),
      "swiglu: gate ", gate.sizes(), " and up ", up.sizes(),
      " must be equal matrices, with a factor for each row or none");
  if (const auto out = backend.uses_gpu_kernel(gate) ? gpu_swiglu(gate, up, factors, limit) : std::nullopt) return *out;
  if (!backend.uses_cpu_kernel(gate)) return swiglu_reference(gate, up, factors, limit);
  const auto bound = static_cast<float>(limit);

  return differentiable({gate, up, factors}, [&](const Wanted&) {
    const Tensors inputs{with_contiguous_rows(gate), with_contiguous_rows(up),
                         factors.defined() ? factors.contiguous() : factors};
    const Tensor out = empty_rows_like(gate);
    kernels::swiglu(matrix_view(inputs[0]), matrix_view(inputs[1]), float_data(inputs[2]), bound, matrix_view(out));
    return Recorded{out, inputs, [bound](const Tensors& saved, const Tensor& gradient) {
                      const Tensor incoming = with_contiguous_rows(gradient);
                      Tensors to;
                      for (const Tensor& input : saved) to.push_back(input.defined() ? empty_rows_like(input) : input);
                      kernels::swiglu_backward(matrix_view(saved[0]), matrix_view(saved[1]), float_data(saved[2]),
                                               bound, matrix_view(incoming), matrix_view(to[0]), matrix_view(to[1]),
                                               float_data(to[2]));
                      return to;
                    }};
  });
}

Tensor gate(const Backend& backend, const Gate& terms, at::ScalarType type) {
  const auto has_shape = [](const Tensor& term, at::IntArrayRef shape) {
    return !term.defined() || term.sizes() == shape;
  };
  const at::IntArrayRef shape = terms.x.sizes();
  require(shape.size() == 2 && has_shape(terms.offsets, shape[1]) && has_shape(terms.rates, shape[1]) &&
              has_shape(terms.values, shape),
          "gate: its offsets, rates or values do not fit an input of shape ", shape);
  if (const auto out = backend.uses_gpu_kernel(terms.x) ? gpu_gate(terms, type) : std::nullopt) return *out;
  if (backend.uses_cpu_kernel(terms.x)) return gate_on_cpu(terms, type);
  Tensor result = terms.x.to(at::kFloat);
  if (terms.offsets.defined()) result = result + terms.offsets;
  if (terms.rates.defined()) result = result * terms.rates;
  result = result.sigmoid();
  if (terms.factor != 1) result = result * terms.factor;
  return (terms.values.defined() ? terms.values * result : result).to(type);
}

Tensor rope(const Backend& backend, const Tensor& x, const Angles& angles, int64_t first_channel, Pairing pairing) {
  const int64_t pairs = angles.cosines.size(1);
  require(x.dim() == 3 && angles.cosines.size(0) == x.size(0) && first_channel + 2 * pairs <= x.size(2),
          "rotate: angles ", angles.cosines.sizes(), " from channel ", first_channel, " do not fit an input of shape ",
          x.sizes());
  if (pairs == 0) return x;
  if (const auto out = backend.uses_gpu_kernel(x) ? gpu_rope(x, angles, first_channel, pairing) : std::nullopt) {
    return *out;
  }
  if (!backend.uses_cpu_kernel(x)) return rope_reference(x, angles, first_channel, pairing);

  const auto turning = [&](bool inverse) -> LinearMap {
    return [=](const Tensor& heads) {
      const Tensor input = with_contiguous_rows(heads);
      const Tensor out = empty_rows_like(heads);
      kernels::rotate(heads_view(input),
                      {.cosines = float_data(angles.cosines),
                       .sines = float_data(angles.sines),
                       .pairs = pairs,
                       .first_channel = first_channel,
                       .interleaved = pairing == Pairing::kInterleaved,
                       .inverse = inverse},
                      heads_view(out));
      return out;
    };
  };
  return with_adjoint(x, turning(false), turning(true));
}

}  // namespace gloam::ops
