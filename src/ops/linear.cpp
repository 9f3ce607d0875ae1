#include "ops/linear.h"

#include "base/error.h"
#include "ops/gpu/dense_matmul.h"
#include "ops/gpu/grouped_matmul.h"
#include "ops/lora_matmul.h"
#include "ops/views.h"

namespace gloam::ops {
namespace {

// Some weights that an input goes through. Each pass makes the matmul for itself, since the data of a stack may come
// and go between them.
struct Use {
  Tensors parameters;
  std::function<LoraMatmul()> matmul;
  int64_t stacked = 0;  // if the parameters are a stack's, the number of its members
};

Use use_of(const LoraMatmul& matmul) {
  return {matmul.parameters(), [matmul] { return matmul; }};
}

Tensor member_of(const Tensor& stack, int64_t member, int64_t count) {
  return stack.defined() ? Stored(stack).member(member, count).values : stack;
}

Tensors parameter_gradients(const Use& use, const LoraMatmul& matmul, const Side& inner, const Side& outer,
                            const Wanted& wanted) {
  Tensors gradients(use.parameters.size());
  if (std::ranges::count(wanted, true) == 0) return gradients;
  if (use.stacked == 0) {
    matmul.add_gradients(inner, outer, wanted, gradients);
    return gradients;
  }
  for (size_t factor = 0; factor < kFactors; ++factor) {
    if (wanted[factor]) gradients[factor] = at::zeros_like(use.parameters[factor]);
  }
  Tensors of_members;
  Wanted wanted_of_members;
  for (int64_t index = 0; index < use.stacked * kFactors; ++index) {
    of_members.push_back(member_of(gradients[index % kFactors], index / kFactors, use.stacked));
    wanted_of_members.push_back(wanted[index % kFactors]);
  }
  matmul.add_gradients(inner, outer, wanted_of_members, of_members);
  return gradients;
}

// saved: the input, and then its low-rank part for each use
Tensors backward(const std::vector<Use>& uses, Direction direction, const Wanted& wanted, at::ScalarType input_type,
                 const Tensors& saved, const Tensors& incoming) {
  const bool outward = direction == Direction::kOutward;
  Tensors gradients;
  Tensor to_input;
  for (size_t index = 0; index < uses.size(); ++index) {
    const LoraMatmul matmul = uses[index].matmul();
    const Side input{saved[0], saved[index + 1]};
    const Side output = matmul.with_low_rank(incoming[index], reverse(direction));
    const auto own = wanted.begin() + std::ssize(gradients);
    std::ranges::copy(parameter_gradients(uses[index], matmul, outward ? input : output, outward ? output : input,
                                          {own, own + std::ssize(uses[index].parameters)}),
                      std::back_inserter(gradients));
    if (wanted.back()) to_input = matmul.project(output, reverse(direction), input_type, to_input);
  }
  gradients.push_back(to_input);
  return gradients;
}

// x: as a Side has it
Tensors apply(const Tensor& x, const std::vector<Use>& uses, Direction direction, at::ScalarType type) {
  Tensors inputs;
  for (const Use& use : uses) inputs.insert(inputs.end(), use.parameters.begin(), use.parameters.end());
  inputs.push_back(x);
  return differentiable_many(inputs, [&](const Wanted& wanted) {
    RecordedMany recorded{
        {}, {with_contiguous_rows(x)}, std::bind_front(backward, uses, direction, wanted, x.scalar_type())};
    for (const Use& use : uses) {
      const LoraMatmul matmul = use.matmul();
      const Side from = matmul.with_low_rank(recorded.saved[0], direction);
      recorded.outputs.push_back(matmul.project(from, direction, type));
      recorded.saved.push_back(from.low_rank);
    }
    // Frozen weights need nothing of the input, which can then be freed.
    if (std::find(wanted.begin(), wanted.end() - 1, true) == wanted.end() - 1) recorded.saved[0].reset();
    return recorded;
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
  return apply(x, {use_of({backend, {weight}, std::move(pieces)})}, direction, x.scalar_type()).front();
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

Use use_of_stack(const Backend& backend, const Weight& stack, const std::vector<int64_t>& counts) {
  const int64_t count = std::ssize(counts);
  const auto take_apart = [=] {
    std::vector<Weight> members;
    members.reserve(count);
    for (int64_t member = 0; member < count; ++member) {
      members.push_back({stack.base.member(member, count), member_of(stack.a, member, count),
                         member_of(stack.b, member, count), stack.scale});
    }
    return grouped_matmul(backend, std::move(members), counts);
  };
  return {tensors_of({stack}), take_apart, count};
}

Tensors linear_rows(const Backend& backend, const Tensor& x, const std::vector<Weight>& weights,
                    std::optional<Range> rows, at::ScalarType type) {
  std::vector<Range> used;
  for (const Weight& weight : weights) {
    check_input(x, x.size(0), weight);
    used.push_back(rows.value_or(Range{0, weight.outer()}));
  }
  if (backend.uses_gpu_kernel(x)) return DenseMatmul(backend, weights, used).apply(x, Direction::kOutward, type);
  std::vector<Use> uses;
  uses.reserve(weights.size());
  for (size_t index = 0; index < weights.size(); ++index) {
    uses.push_back(use_of({backend, {weights[index]}, {{0, used[index], {0, x.size(0)}, 0}}}));
  }
  return apply(x, uses, Direction::kOutward, type);
}

}  // namespace

Tensor linear(const Backend& backend, const Tensor& x, const Weight& weight, std::optional<at::ScalarType> type,
              std::optional<Range> rows) {
  return linear_rows(backend, x, {weight}, rows, type.value_or(x.scalar_type())).front();
}

Tensors linear_together(const Backend& backend, const Tensor& x, const std::vector<Weight>& weights,
                        std::optional<Range> rows) {
  return linear_rows(backend, x, weights, rows, x.scalar_type());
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
  return apply(x, {use_of(grouped_matmul(backend, std::move(weights), counts))}, Direction::kOutward, x.scalar_type())
      .front();
}

Tensors stacked_linear(const Backend& backend, const Tensor& x, const std::vector<Weight>& stacks,
                       const std::vector<int64_t>& counts, Result result) {
  for (const Weight& stack : stacks) {
    require(!counts.empty() && stack.outer() % std::ssize(counts) == 0, "linear: a stack of ", stack.outer(),
            " rows for ", counts.size(), " groups");
    check_input(x, c10::sum_integers(counts), stack);
  }
  if (backend.uses_gpu_kernel(x)) return stacked_linear_on_gpu(backend, x, stacks, counts, result);
  std::vector<Use> uses;
  uses.reserve(stacks.size());
  for (const Weight& stack : stacks) uses.push_back(use_of_stack(backend, stack, counts));
  return apply(x, uses, Direction::kOutward, x.scalar_type());
}

Tensor absorb(const Backend& backend, const Tensor& x, const Weight& weight, Range rows) {
  return apply_by_head(backend, x, weight, rows, Direction::kInward);
}

Tensor expand(const Backend& backend, const Tensor& x, const Weight& weight, Range rows) {
  return apply_by_head(backend, x, weight, rows, Direction::kOutward);
}

}  // namespace gloam::ops
