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

Tensor mix_on_cpu(const Tensors& parts, const Tensor& weights) {
  std::vector<kernels::Heads> views(parts.size());
  std::ranges::transform(parts, views.begin(), [](const Tensor& part) { return heads_view(part); });
  const Tensor contiguous = weights.contiguous();
  Tensor out = at::empty(resized(parts.front().sizes(), 1, weights.size(1)), parts.front().options());
  kernels::mix_streams(views, float_data(contiguous), heads_view(out));
  return out;
}

}  // namespace

// The gradient is the sum of each term's weights times its rows.
struct Streams::GradientTerms {
  Tensors weights;  // [tokens, n, m], float32
  Tensors rows;     // [tokens, m, width]

  void add(const Tensor& own_weights, const Tensor& own_rows) {
    weights.push_back(own_weights);
    rows.push_back(with_contiguous_rows(own_rows));
  }

  // factors: [tokens]
  void add_scaled(const Tensor& factors, const Tensor& streams) {
    add(factors.view({-1, 1, 1}) * at::eye(streams.size(1), factors.options()), streams);
  }

  // With `others`, which is what autograd has summed of any other uses.
  Tensor take_sum(const Tensor& others) {
    add_scaled(at::ones({others.size(0)}, float32_like(others)), others);
    return mix_on_cpu(std::exchange(rows, {}), at::cat(std::exchange(weights, {}), 2));
  }
};

Streams::Streams(const Backend& backend, const Tensor& streams) : backend_(backend), streams_(streams) {
  require(streams.dim() == 3, "streams must be [tokens, streams, width], and are ", streams.sizes());
  if (backend.uses_cpu_kernel(streams)) {
    terms_ = std::make_shared<GradientTerms>();
    streams_ = with_adjoint(
        streams, [](const Tensor& given) { return with_contiguous_rows(given).alias(); },
        [terms = terms_](const Tensor& gradient) { return terms->take_sum(gradient); });
  }
  flat_ = streams_.flatten(1);
}

Tensor Streams::mean_square() const {
  const auto backward = [backend = backend_, terms = terms_, shape = streams_.sizes().vec()](const Tensors& saved,
                                                                                             const Tensor& gradient) {
    const Tensor& x = saved[0];
    const Tensor factors = gradient * (2 / static_cast<double>(x.size(1)));
    if (terms) {
      terms->add_scaled(factors, x.reshape(shape));
      return Tensors(1);
    }
    // Each row as one stream. ATen's product of two types takes three times as long on a GPU.
    if (backend.uses_gpu_kernel(x)) {
      if (const auto scaled = gpu_mix_streams(x.unsqueeze(1), {}, factors.view({-1, 1, 1}))) {
        return Tensors{scaled->squeeze(1)};
      }
    }
    Tensor to_x = at::empty(x.sizes(), x.options());
    return Tensors{at::mul_out(to_x, x, factors.unsqueeze(1))};
  };
  return differentiable({flat_}, [&](const Wanted&) {
    const Tensor lengths = at::linalg_vector_norm(flat_, 2, Shape{1}, /*keepdim=*/false, at::kFloat);
    return Recorded{lengths.square() / flat_.size(1), {flat_}, backward};
  });
}

Tensor Streams::mix(const Tensor& extra, const Tensor& weights) const {
  const Tensor appended =
      extra.defined() ? extra.unsqueeze(1) : at::empty(resized(streams_.sizes(), 1, 0), streams_.options());
  require(appended.sizes().equals(resized(streams_.sizes(), 1, appended.size(1))) && weights.dim() == 3 &&
              weights.size(0) == streams_.size(0) && weights.size(2) == streams_.size(1) + appended.size(1) &&
              weights.scalar_type() == at::kFloat,
          "mixing streams: streams ", streams_.sizes(), ", extra rows ", appended.sizes(), " and float32 weights ",
          weights.sizes(), " do not fit");
  if (const auto out = backend_.uses_gpu_kernel(streams_) ? gpu_mix_streams(streams_, extra, weights) : std::nullopt) {
    return *out;
  }
  if (!terms_) return weights.bmm(at::cat({streams_, appended}, 1).to(at::kFloat)).to(streams_.scalar_type());

  return differentiable({streams_, appended, weights}, [&](const Wanted& wanted) {
    const Tensors inputs{streams_, with_contiguous_rows(appended), weights.contiguous()};
    const auto backward = [terms = wanted[0] ? terms_ : nullptr](const Tensors& saved, const Tensor& gradient) {
      const Tensor incoming = with_contiguous_rows(gradient);
      if (terms) terms->add(saved[2].narrow(2, 0, saved[0].size(1)).mT(), incoming);
      const Tensor to_extra = at::empty(saved[1].sizes(), saved[1].options());
      const Tensor to_weights = at::empty_like(saved[2]);
      kernels::mix_streams_backward(std::array{heads_view(saved[0]), heads_view(saved[1])}, float_data(saved[2]),
                                    heads_view(incoming), heads_view(to_extra), float_data(to_weights));
      return Tensors{{}, to_extra, to_weights};
    };
    return Recorded{mix_on_cpu({inputs[0], inputs[1]}, inputs[2]), inputs, backward};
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
