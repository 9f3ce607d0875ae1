#include "ops/gpu/rowwise.h"
#include "ops/gpu/rows.h"
#include "parallel/differentiable.h"

namespace gloam::ops {
namespace {

// saved: x and the weight
Tensors rms_norm_backward(const Tensors& saved, const Tensor& gradient, float epsilon, bool wants_weight) {
  const Tensor& x = saved[0];
  const Tensor incoming = aligned_rows(gradient);
  const Tensor to_x = empty_rows_like(x);
  const Tensor scales = at::empty({x.size(0)}, float32_like(x));
  gpu()->launch(cuda::RmsNormBackward{extent_of(x), any_rows(x), device_data<float>(saved[1]), epsilon,
                                      any_rows(incoming), any_rows(to_x), device_data<float>(scales)});
  if (!wants_weight) return {to_x, Tensor()};
  const Tensor parts = at::empty({ceil_div(x.size(0), cuda::kStripRows), x.size(1)}, float32_like(x));
  gpu()->launch(cuda::RmsNormWeightGradient{extent_of(x), any_rows(x), any_rows(incoming), device_data<float>(scales),
                                            device_data<float>(parts)});
  return {to_x, parts.sum(0)};
}

// saved: the gate, the linear part and the factors
cuda::SwiGlu swiglu_problem(const Tensors& saved, float limit, const Tensor& out) {
  return {extent_of(out), any_rows(saved[0]), any_rows(saved[1]), device_data<float>(saved[2]), limit, any_rows(out)};
}

// saved: x, the offsets, the rates and the values
cuda::Gate gate_problem(const Tensors& saved, float factor, const Tensor& out) {
  return {extent_of(out),        any_rows(saved[0]), device_data<float>(saved[1]), device_data<float>(saved[2]), factor,
          rows_if_any(saved[3]), any_rows(out)};
}

Tensors gate_backward(const Tensors& saved, const Tensor& gradient, float factor, const Wanted& wanted) {
  const Tensor incoming = aligned_rows(gradient);
  Tensors to = empty_gradients({saved[0], {}, {}, saved[3]});
  gpu()->launch(cuda::GateBackward{gate_problem(saved, factor, incoming), any_rows(to[0]), rows_if_any(to[3])});
  if (wanted[1]) to[1] = to[0].sum(0, /*keepdim=*/false, at::kFloat);
  if (wanted[2]) {
    to[2] = (to[0] * (saved[1].defined() ? saved[0] + saved[1] : saved[0].to(at::kFloat))).sum(0) / saved[2];
  }
  return to;
}

}  // namespace

std::optional<Tensor> gpu_rms_norm(const Tensor& x, const Tensor& weight, double epsilon) {
  const auto error = [&] {
    return error_against_reference(
        [&](const Backend& backend, const Tensors& in) { return rms_norm(backend, in[0], in[1], epsilon); },
        {rows_of_noise(x, 1), proof_noise({x.size(1)}, at::kFloat, 2)});
  };
  if (!is_proven(cuda::RmsNorm{extent_of(x)}, concat("an RMS norm over ", x.size(1), " channels"), error)) return {};

  return differentiable({x, weight}, [&](const Wanted& wanted) {
    const auto small = static_cast<float>(epsilon);
    const Tensors inputs{aligned_rows(x), aligned_rows(weight.to(at::kFloat))};
    const Tensor out = empty_rows_like(x);
    gpu()->launch(
        cuda::RmsNorm{extent_of(x), any_rows(inputs[0]), device_data<float>(inputs[1]), small, any_rows(out)});
    return Recorded{out, inputs, [small, wanted](const Tensors& saved, const Tensor& gradient) {
                      return rms_norm_backward(saved, gradient, small, wanted[1]);
                    }};
  });
}

void gpu_copy_heads(const Tensor& to, const Tensor& from) {
  const auto error = [] {
    const Tensor values = proof_noise({kProofRows, 3, 40}, at::kBFloat16, 1).narrow(2, 8, 24);
    const Tensor copy = at::zeros(values.sizes(), values.options());
    gpu_copy_heads(copy, values);
    return copy.equal(values) ? 0.0 : 1.0;
  };
  const cuda::CopyHeads problem{to.size(0), to.size(1), to.size(2), device_heads<const cuda::BFloat16>(from),
                                device_heads<cuda::BFloat16>(to)};
  const auto is_taken = [](const Tensor& x) { return x.scalar_type() == at::kBFloat16 && has_aligned_rows(x); };
  if (is_taken(to) && is_taken(from) && gpu()->solves(problem) && prove_once("a copy of heads", error, 0)) {
    gpu()->launch(problem);
  } else {
    to.copy_(from);
  }
}

std::optional<Tensor> gpu_swiglu(const Tensor& gate, const Tensor& up, const Tensor& factors, double limit) {
  const auto error = [&] {
    return error_against_reference(
        [&](const Backend& backend, const Tensors& in) { return swiglu(backend, in[0], in[1], in[2], 2); },
        {rows_of_noise(gate, 1), rows_of_noise(up, 2), proof_noise({kProofRows}, at::kFloat, 3)});
  };
  if (!is_proven(cuda::SwiGlu{extent_of(gate)}, concat("SwiGLU over ", gate.size(1), " channels"), error)) return {};

  return differentiable({gate, up, factors}, [&](const Wanted&) {
    const auto bound = static_cast<float>(limit);
    const Tensors inputs{aligned_rows(gate), aligned_rows(up), factors.defined() ? factors.contiguous() : factors};
    const Tensor out = empty_rows_like(gate);
    gpu()->launch(swiglu_problem(inputs, bound, out));
    return Recorded{out, inputs, [bound](const Tensors& saved, const Tensor& gradient) {
                      const Tensor incoming = aligned_rows(gradient);
                      // Side by side, as a grouped matmul takes them.
                      Tensors to = at::empty({incoming.size(0), 2, incoming.size(1)}, saved[0].options()).unbind(1);
                      to.push_back(saved[2].defined() ? empty_rows_like(saved[2]) : Tensor());
                      gpu()->launch(cuda::SwiGluBackward{swiglu_problem(saved, bound, incoming), any_rows(to[0]),
                                                         any_rows(to[1]), device_data<float>(to[2])});
                      return to;
                    }};
  });
}

std::optional<Tensor> gpu_gate(const Gate& terms, at::ScalarType type) {
  const Tensor& x = terms.x;
  const auto error = [&] {
    return error_against_reference(
        [&](const Backend& backend, const Tensors& in) {
          return gate(backend, {in[0], in[1], in[2].exp(), -2, in[3]}, type);
        },
        {rows_of_noise(x, 1), proof_noise({x.size(1)}, at::kFloat, 2), proof_noise({x.size(1)}, at::kFloat, 3),
         rows_of_noise(x, 4)});
  };
  if (!is_proven(cuda::Gate{extent_of(x)}, concat("a gate over ", x.size(1), " channels"), error)) return {};

  Tensors inputs{x, terms.offsets, terms.rates, terms.values};
  return differentiable(Tensors(inputs), [&](const Wanted& wanted) {
    for (Tensor& input : inputs) input = input.defined() ? aligned_rows(input) : input;
    const auto factor = static_cast<float>(terms.factor);
    const Tensor out = at::empty(x.sizes(), x.options().dtype(type));
    gpu()->launch(gate_problem(inputs, factor, out));
    return Recorded{out, inputs, [factor, wanted](const Tensors& saved, const Tensor& gradient) {
                      return gate_backward(saved, gradient, factor, wanted);
                    }};
  });
}

std::optional<Tensor> gpu_rope(const Tensor& x, const Angles& angles, int64_t first_channel, Pairing pairing) {
  const cuda::Rotate sizes{.tokens = x.size(0),
                           .heads = x.size(1),
                           .width = x.size(2),
                           .first_channel = first_channel,
                           .pairs = angles.cosines.size(1),
                           .interleaved = pairing == Pairing::kInterleaved};
  const auto error = [&] {
    const Tensor turns = rows_of_noise(angles.cosines, 1);
    const Angles own{turns.cos(), turns.sin()};
    return error_against_reference(
        [&](const Backend& backend, const Tensors& in) { return rope(backend, in[0], own, first_channel, pairing); },
        {rows_of_noise(x, 2)});
  };
  const std::string what = concat("a rotation of ", sizes.pairs, sizes.interleaved ? " interleaved" : "",
                                  " pairs from channel ", first_channel, " of ", sizes.width);
  if (!is_proven(sizes, what, error)) return {};

  const Angles aligned{aligned_rows(angles.cosines), aligned_rows(angles.sines)};
  const auto turning = [&](bool inverse) -> LinearMap {
    return [=](const Tensor& heads) {
      const Tensor input = aligned_rows(heads);
      const Tensor out = empty_rows_like(heads);
      cuda::Rotate problem = sizes;
      problem.inverse = inverse;
      problem.cosines = device_data<float>(aligned.cosines);
      problem.sines = device_data<float>(aligned.sines);
      problem.x = any_rows(input);
      problem.head_stride = input.stride(1);
      problem.out = any_rows(out);
      gpu()->launch(problem);
      return out;
    };
  };
  return with_adjoint(x, turning(false), turning(true));
}

}  // namespace gloam::ops
