#include "ops/linear.h"

#include "base/error.h"
#include "ops/adapted_product.h"

namespace gloam::ops {
namespace {

// x: [tokens, heads, width]
Tensor apply(const Tensor& x, const AdaptedProduct& product, Direction direction, at::ScalarType type) {
  Tensors inputs = product.parameters();
  inputs.push_back(x);
  return differentiable(inputs, [&](const Wanted& wanted) {
    const Side from = product.enter(x, direction);
    const Backward backward = [=, input_type = x.scalar_type()](const Tensors& saved, const Tensor& gradient) {
      const Side input{saved[0], saved[1]};
      const Side output = product.enter(gradient, reverse(direction));
      const bool outward = direction == Direction::kOutward;
      Tensors gradients;
      product.add_gradients(outward ? input : output, outward ? output : input, wanted, gradients);
      gradients.push_back(wanted.back() ? product.cross(output, reverse(direction), input_type) : Tensor());
      return gradients;
    };
    // Frozen weights need nothing of the input, which can then be freed.
    const bool trains = std::find(wanted.begin(), wanted.end() - 1, true) != wanted.end() - 1;
    return Recorded{product.cross(from, direction, type), {trains ? from.full : Tensor(), from.thin}, backward};
  });
}

void check_input(const Tensor& x, int64_t rows, const Weight& weight) {
  require(x.sizes().equals({rows, weight.inner()}), "linear: wanted an input of shape [", rows, ", ", weight.inner(),
          "], and was given ", x.sizes());
}

Tensor apply_by_head(const Tensor& x, const Weight& weight, Range rows, Direction direction) {
  require(x.dim() == 3 && weight.outer() % x.size(1) == 0 && rows.end <= weight.outer() / x.size(1),
          "absorb or expand: ", "an input of shape ", x.sizes(), " does not fit rows ", rows.begin, " to ", rows.end,
          " of each head of a weight of ", weight.outer(), " rows");
  std::vector<Piece> pieces;
  pieces.reserve(x.size(1));
  for (int64_t head = 0; head < x.size(1); ++head) {
    pieces.push_back({0, rows.shifted(head * weight.outer() / x.size(1)), {0, x.size(0)}, head});
  }
  return apply(x, {{weight}, std::move(pieces)}, direction, x.scalar_type());
}

}  // namespace

Tensor linear(const Tensor& x, const Weight& weight, std::optional<at::ScalarType> type, std::optional<Range> rows) {
  check_input(x, x.size(0), weight);
  const AdaptedProduct product({weight}, {{0, rows.value_or(Range{0, weight.outer()}), {0, x.size(0)}, 0}});
  return apply(x.unsqueeze(1), product, Direction::kOutward, type.value_or(x.scalar_type())).squeeze(1);
}

Tensor grouped_linear(const Tensor& x, std::vector<Weight> weights, const std::vector<int64_t>& counts) {
  require(!weights.empty() && weights.size() == counts.size(), "linear: ", weights.size(), " weights for ",
          counts.size(), " groups");
  std::vector<Piece> pieces;
  int64_t row = 0;
  for (size_t group = 0; group < weights.size(); ++group) {
    pieces.push_back({group, {0, weights[group].outer()}, {row, row + counts[group]}, 0});
    row += counts[group];
  }
  check_input(x, row, weights.front());
  return apply(x.unsqueeze(1), {std::move(weights), std::move(pieces)}, Direction::kOutward, x.scalar_type())
      .squeeze(1);
}

Tensor absorb(const Tensor& x, const Weight& weight, Range rows) {
  return apply_by_head(x, weight, rows, Direction::kInward);
}

Tensor expand(const Tensor& x, const Weight& weight, Range rows) {
  return apply_by_head(x, weight, rows, Direction::kOutward);
}

}  // namespace gloam::ops
