#include "ops/gpu/rowwise.h"

#include "base/error.h"
#include "device/gpu.h"
#include "kernels/cuda/rowwise.h"
#include "ops/backend.h"
#include "ops/convolution.h"
#include "ops/dispatch.h"
#include "ops/gpu/proof.h"
#include "ops/gpu/views.h"
#include "ops/streams.h"
#include "parallel/differentiable.h"

namespace gloam::ops {
namespace {

namespace cuda = kernels::cuda;

constexpr int64_t kProofRows = cuda::kStripRows + 5;

cuda::AnyRows any_rows(const Tensor& tensor) {
  require(tensor.scalar_type() == at::kFloat || tensor.scalar_type() == at::kBFloat16,
          "the GPU kernels do not take tensors of type ", tensor.scalar_type());
  return {tensor.data_ptr(), tensor.stride(0), tensor.scalar_type() == at::kFloat};
}

cuda::Extent extent_of(const Tensor& matrix) { return {matrix.size(0), matrix.size(1)}; }

Tensor empty_rows_like(const Tensor& x) { return at::empty(x.sizes(), x.options()); }

Tensors empty_gradients(const Tensors& inputs) {
  Tensors gradients;
  for (const Tensor& input : inputs) gradients.push_back(input.defined() ? empty_rows_like(input) : input);
  return gradients;
}

Tensor rows_of_noise(const Tensor& like, uint64_t seed) {
  return proof_noise(resized(like.sizes(), 0, kProofRows), like.scalar_type(), seed);
}

// Whether a kernel solves the problem. If so, it has been compared with the twin.
template <typename Problem>
bool is_proven(const Problem& problem, const std::string& what, const std::function<double()>& error) {
  if (!gpu()->solves(problem)) {
    note_twin(what);
    return false;
  }
  return prove_once(what, error);
}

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

// [tokens, streams, width], with each token's streams side by side.
Tensor aligned_streams(const Tensor& streams) { return aligned_rows(streams.flatten(1)).view(streams.sizes()); }

cuda::AnyRows rows_if_any(const Tensor& tensor) { return tensor.defined() ? any_rows(tensor) : cuda::AnyRows(); }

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
  if (wanted[2])
    to[2] = (to[0] * (saved[1].defined() ? saved[0] + saved[1] : saved[0].to(at::kFloat))).sum(0) / saved[2];
  return to;
}

cuda::Slots slots_problem(const Tensor& by_token, const Tensor& by_slot, const Tensor& slots) {
  return {extent_of(by_token), slots.size(1), device_data<int64_t>(slots), any_rows(by_token), any_rows(by_slot)};
}

// Each of the two is the other's backward pass.
bool has_slot_kernels(const Tensor& x) {
  const auto error = [&] {
    const Dispatch dispatch(proof_noise({kProofRows, 8}, at::kFloat, 1).argsort(int64_t{1}).narrow(1, 0, 3));
    return error_against_twin([&](const Tensors& in) { return dispatch.spread(in[0]); }, {rows_of_noise(x, 2)});
  };
  return is_proven(cuda::CopyToSlots{{extent_of(x)}}, concat("dispatching tokens of ", x.size(1), " channels"), error);
}

}  // namespace

std::optional<Tensor> gpu_rms_norm(const Tensor& x, const Tensor& weight, double epsilon) {
  const auto error = [&] {
    return error_against_twin([&](const Tensors& in) { return rms_norm(in[0], in[1], epsilon); },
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

std::optional<Tensor> gpu_swiglu(const Tensor& gate, const Tensor& up, const Tensor& factors, double limit) {
  const auto error = [&] {
    return error_against_twin([&](const Tensors& in) { return swiglu(in[0], in[1], in[2], 2); },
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
                      // Side by side, as a grouped product takes them.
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
    return error_against_twin([&](const Tensors& in) { return gate({in[0], in[1], in[2].exp(), -2, in[3]}, type); },
                              {rows_of_noise(x, 1), proof_noise({x.size(1)}, at::kFloat, 2),
                               proof_noise({x.size(1)}, at::kFloat, 3), rows_of_noise(x, 4)});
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

std::optional<Tensor> gpu_rotate(const Tensor& x, const Angles& angles, int64_t first_channel, Pairing pairing) {
  const cuda::Rotate sizes{.tokens = x.size(0),
                           .heads = x.size(1),
                           .width = x.size(2),
                           .first_channel = first_channel,
                           .pairs = angles.cosines.size(1),
                           .interleaved = pairing == Pairing::kInterleaved};
  const auto error = [&] {
    const Tensor turns = rows_of_noise(angles.cosines, 1);
    const Angles own{turns.cos(), turns.sin()};
    return error_against_twin([&](const Tensors& in) { return rotate(in[0], own, first_channel, pairing); },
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

std::optional<Tensor> gpu_convolution(const Tensor& x, const Tensor& sources, const Tensor& filter) {
  const int64_t taps = sources.size(1);
  const auto error = [&] {
    const Tensor causal = (at::arange(kProofRows).unsqueeze(1) + at::arange(1 - taps, 1)).clamp_min(-1);
    return error_against_twin(
        [&](const Tensors& in) { return short_convolution(in[0], causal, in[1], in[2]); },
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

std::optional<Tensor> gpu_mix_streams(const Tensor& streams, const Tensor& extra, const Tensor& weights) {
  const auto error = [&] {
    Tensors inputs{rows_of_noise(streams, 1), rows_of_noise(weights, 2)};
    if (extra.defined()) inputs.push_back(rows_of_noise(extra, 3));
    return error_against_twin(
        [](const Tensors& in) { return mix_streams(in[0], in.size() > 2 ? in[2] : Tensor(), in[1]); }, inputs);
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
    return error_against_twin([&](const Tensors& in) { return sinkhorn(in[0], iterations, epsilon); },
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

std::optional<Tensor> gpu_copy_to_slots(const Tensor& x, const Tensor& slots) {
  if (!has_slot_kernels(x)) return {};
  const Tensor input = aligned_rows(x);
  const Tensor out = x.new_empty({slots.numel(), x.size(1)});
  gpu()->launch(cuda::CopyToSlots{slots_problem(input, out, slots)});
  return out;
}

std::optional<Tensor> gpu_sum_over_slots(const Tensor& x, const Tensor& slots) {
  if (!has_slot_kernels(x)) return {};
  const Tensor input = aligned_rows(x);
  const Tensor out = x.new_empty({slots.size(0), x.size(1)});
  gpu()->launch(cuda::SumOverSlots{slots_problem(out, input, slots)});
  return out;
}

}  // namespace gloam::ops
