#include "ops/gpu/dense_matmul.h"

#include "ops/gpu/operands.h"

namespace gloam::ops {
namespace {

// Activations as a batch with a matrix for each head, and as one matrix with a row for each token and head.
Tensor by_head(const Tensor& activations) { return activations.dim() == 3 ? activations.transpose(0, 1) : activations; }
Tensor flat(const Tensor& activations) { return activations.flatten(0, -2); }

Tensor empty_beside(const Tensor& activations, int64_t width, at::ScalarType type) {
  return at::empty(resized(activations.sizes(), activations.dim() - 1, width), activations.options().dtype(type));
}

// out (+)= scale * left x right, for matrices or batches of them
void multiply_into(Tensor out, bool accumulate, const Tensor& left, const Tensor& right, double scale = 1) {
  const int kept = accumulate ? 1 : 0;
  if (left.numel() == 0) {
    if (!accumulate) out.zero_();
  } else if (out.scalar_type() == at::kBFloat16) {
    out.dim() == 2 ? out.addmm_(left, right, kept, scale) : out.baddbmm_(left, right, kept, scale);
  } else if (out.dim() == 2) {
    at::addmm_out(out, out, left, right, at::kFloat, kept, scale);
  } else {
    at::baddbmm_out(out, out, left, right, at::kFloat, kept, scale);
  }
}

}  // namespace

DenseMatmul::DenseMatmul(const Backend& backend, std::vector<Weight> weights, std::vector<Range> rows, int64_t heads)
    : factors_(backend.factors), weights_(std::move(weights)), rows_(std::move(rows)), heads_(heads) {
  for (const Weight& weight : weights_) {
    const int64_t first = ranks_.empty() ? 0 : ranks_.back().end;
    ranks_.push_back({first, first + (weight.adapted() ? weight.a.size(0) : 0)});
  }
}

Tensors DenseMatmul::rounded_factors() const {
  return FactorCache::recall(factors_, weights_, [&] {
    const at::TensorOptions options = weights_.front().base.values.options().dtype(at::kBFloat16);
    Tensors rounded(weights_.size());
    rounded.push_back(at::empty({ranks_.back().end, weights_.front().inner()}, options));
    Tensors sources;
    Tensors destinations;
    for (size_t index = 0; index < weights_.size(); ++index) {
      const Weight& weight = weights_[index];
      if (!weight.adapted()) continue;
      rounded[index] = at::empty(weight.b.sizes(), options);
      sources.insert(sources.end(), {weight.a, weight.b});
      destinations.insert(destinations.end(), {rows_of(rounded.back(), ranks_[index]), rounded[index]});
    }
    at::_foreach_copy_(destinations, sources);
    return rounded;
  });
}

Tensor DenseMatmul::used_rows(const Tensor& matrix, size_t weight) const {
  return slice_of(heads_ == 1 ? matrix : matrix.unflatten(0, {heads_, -1}), -2, rows_[weight]);
}

Tensor DenseMatmul::rounded_base(size_t weight) const {
  const Stored& base = weights_[weight].base;
  return heads_ == 1 ? to_bfloat16(base.slice(0, rows_[weight])) : used_rows(to_bfloat16(base), weight);
}

// An adapter's scale goes with its B, in whichever matmul that takes part.
DenseMatmul::Side DenseMatmul::with_low_rank(Tensors full, Direction direction) const {
  for (Tensor& part : full) part = part.to(at::kBFloat16);
  if (ranks_.back().end == 0) return {std::move(full), {}};
  const Tensors factors = rounded_factors();
  const Tensor low_rank = empty_beside(full.front(), ranks_.back().end, at::kBFloat16);
  if (direction == Direction::kOutward) multiply_into(flat(low_rank), false, flat(full.front()), factors.back().t());
  for (size_t index = 0; direction == Direction::kInward && index < weights_.size(); ++index) {
    if (!weights_[index].adapted()) continue;
    multiply_into(by_head(slice_of(low_rank, -1, ranks_[index])), false, by_head(full[index]),
                  used_rows(factors[index], index), weights_[index].scale);
  }
  return {std::move(full), low_rank};
}

// The adapters go first. Their term is small, so it is what a bfloat16 result rounds twice.
Tensors DenseMatmul::project(const Side& from, Direction direction, at::ScalarType type) const {
  const Tensors factors = from.low_rank.defined() ? rounded_factors() : Tensors();
  const bool has_tokens = from.full.front().size(0) > 0;
  if (direction == Direction::kInward) {
    const Tensor to = empty_beside(from.full.front(), weights_.front().inner(), type);
    if (from.low_rank.defined()) multiply_into(flat(to), false, flat(from.low_rank), factors.back());
    for (size_t index = 0; has_tokens && index < weights_.size(); ++index) {
      multiply_into(by_head(to), from.low_rank.defined() || index > 0, by_head(from.full[index]), rounded_base(index));
    }
    return {to};
  }
  Tensors to;
  for (size_t index = 0; index < weights_.size(); ++index) {
    const Weight& weight = weights_[index];
    const Tensor out = by_head(to.emplace_back(empty_beside(from.full.front(), rows_[index].size(), type)));
    if (weight.adapted()) {
      multiply_into(out, false, by_head(slice_of(from.low_rank, -1, ranks_[index])),
                    used_rows(factors[index], index).mT(), weight.scale);
    }
    if (has_tokens) multiply_into(out, weight.adapted(), by_head(from.full.front()), rounded_base(index).mT());
  }
  return to;
}

void DenseMatmul::add_gradients(const Side& inner, const Side& outer, const Wanted& wanted, Tensors& gradients) const {
  const Tensors tensors = tensors_of(weights_);
  gradients.resize(tensors.size());
  const auto add_to_rows = [&](size_t weight, Factor factor, const Tensor& right, double scale) {
    const Tensor& tensor = tensors[weight * kFactors + factor];
    Tensor& gradient = gradients[weight * kFactors + factor];
    const bool overwrites = !gradient.defined() && heads_ * rows_[weight].size() == tensor.size(0);
    if (overwrites) gradient = at::empty(tensor.sizes(), float32_like(tensor));
    if (!gradient.defined()) gradient = at::zeros(tensor.sizes(), float32_like(tensor));
    multiply_into(used_rows(gradient, weight), !overwrites, by_head(outer.full[weight]).mT(), by_head(right), scale);
  };
  Tensor to_all_a;
  for (size_t index = 0; index < weights_.size(); ++index) {
    const size_t first = index * kFactors;
    if (wanted[first + kBase]) add_to_rows(index, kBase, inner.full.front(), 1);
    if (wanted[first + kB]) add_to_rows(index, kB, slice_of(inner.low_rank, -1, ranks_[index]), weights_[index].scale);
    if (!wanted[first + kA]) continue;
    if (!to_all_a.defined()) {
      to_all_a = at::empty({ranks_.back().end, inner.full.front().size(-1)}, float32_like(outer.low_rank));
      multiply_into(to_all_a, false, flat(outer.low_rank).t(), flat(inner.full.front()));
    }
    Tensor& gradient = gradients[first + kA];
    gradient = gradient.defined() ? gradient.add_(rows_of(to_all_a, ranks_[index])) : rows_of(to_all_a, ranks_[index]);
  }
}

Tensors DenseMatmul::apply(const Tensor& x, Direction direction, at::ScalarType type) const {
  Tensors inputs = tensors_of(weights_);
  inputs.push_back(x);
  return differentiable_many(inputs, [&](const Wanted& wanted) {
    const Side from = with_low_rank({x}, direction);
    const auto backward = [*this, direction, wanted, input_type = x.scalar_type()](const Tensors& saved,
                                                                                   const Tensors& incoming) {
      const Side input{{saved[0]}, saved[1]};
      const Side output = with_low_rank(incoming, reverse(direction));
      const bool outward = direction == Direction::kOutward;
      Tensors gradients;
      add_gradients(outward ? input : output, outward ? output : input, wanted, gradients);
      gradients.push_back(wanted.back() ? project(output, reverse(direction), input_type).front() : Tensor());
      return gradients;
    };
    // Frozen weights need nothing of the input, which can then be freed.
    const bool trains = std::find(wanted.begin(), wanted.end() - 1, true) != wanted.end() - 1;
    return RecordedMany{
        project(from, direction, type), {trains ? from.full.front() : Tensor(), from.low_rank}, backward};
  });
}

}  // namespace gloam::ops
