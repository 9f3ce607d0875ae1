#include "ops/linear.h"

#include "base/error.h"
#include "ops/gpu/dense_matmul.h"
#include "ops/gpu/grouped_matmul.h"
#include "ops/lora_matmul.h"

namespace gloam::ops {
namespace {

// x: [tokens, heads, width]
Tensor apply(const Tensor& x, const LoraMatmul& matmul, Direction direction, at::ScalarType type) {
  Tensors inputs = matmul.parameters();
  inputs.push_back(x);
  return differentiable(inputs, [&](const Wanted& wanted) {
    const Side from = matmul.with_low_rank(x, direction);
    const Backward backward = [=, input_type = x.scalar_type()](const Tensors& saved, const Tensor& gradient) {
      const Side input{saved[0], saved[1]};
      const Side output = matmul.with_low_rank(gradient, reverse(direction));
      const bool outward = direction == Direction::kOutward;
      Tensors gradients;
      matmul.add_gradients(outward ? input : output, outward ? output : input, wanted, gradients);
      gradients.push_back(wanted.back() ? matmul.project(output, reverse(direction), input_type) : Tensor());
      return gradients;
    };
    // Frozen weights need nothing of the input, which can then be freed.
    const bool trains = std::find(wanted.begin(), wanted.end() - 1, true) != wanted.end() - 1;
    return Recorded{matmul.project(from, direction, type), {trains ? from.full : Tensor(), from.low_rank}, backward};
  });
}

void check_input(const Tensor& x, int64_t rows, const Weight& weight) {
  require(x.sizes().equals({rows, weight.inner()}), "linear: wanted an input of shape [", rows, ", ", weight.inner(),
          "], and was given ", x.sizes());
}

Tensor apply_by_head(const Backend& backend, const Tensor& x, const Weight& weight, Range rows, Direction direction) {
  require(x.dim() == 3 && weight.outer() % x.size(1) == 0 && rows.end <= weight.outer() / x.size(1),
          "absorb or expand: ", "an input of shape ", x.sizes(), " does not fit rows ", rows.begin, " to ", rows.end,
          " of each head of a weight of ", weight.outer(), " rows");
  if (backend.uses_gpu_kernel(x)) {
    const Tensor out =
        DenseMatmul(backend, {weight}, {rows}, x.size(1)).apply(x.squeeze(1), direction, x.scalar_type()).front();
    return x.size(1) == 1 ? out.unsqueeze(1) : out;
  }
  std::vector<Piece> pieces;
  pieces.reserve(x.size(1));
  for (int64_t head = 0; head < x.size(1); ++head) {
    pieces.push_back({0, rows.shifted(head * weight.outer() / x.size(1)), {0, x.size(0)}, head});
  }
  return apply(x, {backend, {weight}, std::move(pieces)}, direction, x.scalar_type());
}

LoraMatmul grouped_matmul(const Backend& backend, std::vector<Weight> weights, const std::vector<int64_t>& counts) {
  std::vector<Piece> pieces;
  int64_t row = 0;
  for (size_t group = 0; group < weights.size(); ++group) {
    pieces.push_back({group, {0, weights[group].outer()}, {row, row + counts[group]}, 0});
    row += counts[group];
  }
  return {backend, std::move(weights), std::move(pieces)};
}

// Each pass takes the members apart for itself, since a stack's data may come and go between them.
Tensor stacked_linear_reference(const Backend& backend, const Tensor& x, const Weight& stack,
                                const std::vector<int64_t>& counts) {
  const int64_t count = std::ssize(counts);
  const auto member_of = [count](const Tensor& all, int64_t member) {
    return all.defined() ? Stored(all).member(member, count).values : all;
  };
  const auto take_apart = [=] {
    std::vector<Weight> members;
    members.reserve(count);
    for (int64_t member = 0; member < count; ++member) {
      members.push_back(
          {stack.base.member(member, count), member_of(stack.a, member), member_of(stack.b, member), stack.scale});
    }
    return grouped_matmul(backend, std::move(members), counts);
  };
  return differentiable({stack.base.values, stack.a, stack.b, x}, [&](const Wanted& wanted) {
    const Backward backward = [=](const Tensors& saved, const Tensor& gradient) {
      Tensors gradients = tensors_of({stack});
      for (size_t factor = 0; factor < kFactors; ++factor) {
        gradients[factor] = wanted[factor] ? at::zeros_like(gradients[factor]) : Tensor();
      }
      Tensors of_members;
      Wanted wanted_of_members;
      for (int64_t index = 0; index < count * kFactors; ++index) {
        of_members.push_back(member_of(gradients[index % kFactors], index / kFactors));
        wanted_of_members.push_back(wanted[index % kFactors]);
      }
      const LoraMatmul matmul = take_apart();
      const Side outer = matmul.with_low_rank(gradient, Direction::kInward);
      matmul.add_gradients({saved[0], saved[1]}, outer, wanted_of_members, of_members);
      gradients.push_back(wanted.back() ? matmul.project(outer, Direction::kInward, gradient.scalar_type()) : Tensor());
      return gradients;
    };
    const LoraMatmul matmul = take_apart();
    const Side inner = matmul.with_low_rank(x, Direction::kOutward);
    const bool trains = wanted[kBase] || wanted[kA] || wanted[kB];
    return Recorded{matmul.project(inner, Direction::kOutward, x.scalar_type()),
                    {trains ? inner.full : Tensor(), inner.low_rank},
                    backward};
  });
}

}  // namespace

Tensor linear(const Backend& backend, const Tensor& x, const Weight& weight, std::optional<at::ScalarType> type,
              std::optional<Range> rows) {
  check_input(x, x.size(0), weight);
  const Range used = rows.value_or(Range{0, weight.outer()});
  const at::ScalarType result = type.value_or(x.scalar_type());
  if (backend.uses_gpu_kernel(x)) {
    return DenseMatmul(backend, {weight}, {used}).apply(x, Direction::kOutward, result).front();
  }
  return apply(x.unsqueeze(1), {backend, {weight}, {{0, used, {0, x.size(0)}, 0}}}, Direction::kOutward, result)
      .squeeze(1);
}

Tensors linear_together(const Backend& backend, const Tensor& x, const std::vector<Weight>& weights) {
  Tensors outputs;
  std::vector<Range> rows;
  for (const Weight& weight : weights) {
    check_input(x, x.size(0), weight);
    rows.push_back({0, weight.outer()});
  }
  if (backend.uses_gpu_kernel(x)) {
    return DenseMatmul(backend, weights, rows).apply(x, Direction::kOutward, x.scalar_type());
  }
  for (const Weight& weight : weights) outputs.push_back(linear(backend, x, weight));
  return outputs;
}

Tensor grouped_linear(const Backend& backend, const Tensor& x, std::vector<Weight> weights,
                      const std::vector<int64_t>& counts) {
  require(!weights.empty() && weights.size() == counts.size(), "linear: ", weights.size(), " weights for ",
          counts.size(), " groups");
  check_input(x, c10::sum_integers(counts), weights.front());
  if (backend.uses_gpu_kernel(x)) {
    Tensors parts = x.split_with_sizes(counts);
    for (size_t group = 0; group < parts.size(); ++group) parts[group] = linear(backend, parts[group], weights[group]);
    return at::cat(parts);
  }
  return apply(x.unsqueeze(1), grouped_matmul(backend, std::move(weights), counts), Direction::kOutward,
               x.scalar_type())
      .squeeze(1);
}

Tensors stacked_linear(const Backend& backend, const Tensor& x, const std::vector<Weight>& stacks,
                       const std::vector<int64_t>& counts, Result result) {
  for (const Weight& stack : stacks) {
    require(!counts.empty() && stack.outer() % std::ssize(counts) == 0, "linear: a stack of ", stack.outer(),
            " rows for ", counts.size(), " groups");
    check_input(x, c10::sum_integers(counts), stack);
  }
  if (backend.uses_gpu_kernel(x)) return stacked_linear_on_gpu(backend, x, stacks, counts, result);
  Tensors outputs;
  for (const Weight& stack : stacks) {
    outputs.push_back(stacked_linear_reference(backend, x.unsqueeze(1), stack, counts).squeeze(1));
  }
  return outputs;
}

Tensor absorb(const Backend& backend, const Tensor& x, const Weight& weight, Range rows) {
  return apply_by_head(backend, x, weight, rows, Direction::kInward);
}

Tensor expand(const Backend& backend, const Tensor& x, const Weight& weight, Range rows) {
  return apply_by_head(backend, x, weight, rows, Direction::kOutward);
}

}  // namespace gloam::ops
