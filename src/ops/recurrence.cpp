#include "ops/recurrence.h"

#include "base/error.h"
#include "kernels/cpu/recurrence.h"
#include "ops/backend.h"
#include "ops/views.h"
#include "parallel/differentiable.h"

namespace gloam::ops {
namespace {

enum Input : uint8_t { kQueries, kKeys, kValues, kLogDecays, kStrengths };

// All that is not differentiable. The output has a row for each token, and after those the kept states.
struct Plan {
  Runs runs;
  Tensor initial;
  std::vector<int64_t> state_rows;
  Shape out_shape;
};

kernels::RecurrenceInputs inputs_view(const Tensors& inputs) {
  return {heads_view(inputs[kQueries]), heads_view(inputs[kKeys]), heads_view(inputs[kValues]),
          heads_view(inputs[kLogDecays]), heads_view(inputs[kStrengths])};
}

kernels::Recurrence problem_view(const Tensors& inputs, const Plan& plan, const Tensor& out) {
  return {inputs_view(inputs), plan.runs, heads_view(plan.initial), plan.state_rows, heads_view(out)};
}

Tensor kernel_forward(const Tensors& inputs, const Plan& plan) {
  const Tensor out = at::empty(plan.out_shape, float32_like(inputs[kValues]));
  kernels::recur(problem_view(inputs, plan, out));
  return out;
}

Tensors kernel_backward(const Tensors& inputs, const Tensor& gradient, const Plan& plan) {
  const int64_t heads = inputs[kValues].size(1);
  Tensors gradients;
  for (const Tensor& input : inputs) {
    gradients.push_back(
        at::empty(resized(input.sizes(), 1, heads), input.size(1) == heads ? input.options() : float32_like(input)));
  }
  const Tensor incoming = with_contiguous_rows(gradient);
  kernels::recur_backward(problem_view(inputs, plan, incoming), inputs_view(gradients));
  for (const Input shared : {kQueries, kKeys}) {
    if (inputs[shared].size(1) != heads) {
      gradients[shared] = gradients[shared].unflatten(1, {inputs[shared].size(1), -1}).sum(2);
    }
  }
  return gradients;
}

// The twin: token by token, as the recurrence is defined. It returns the outputs, followed by the last state.
Tensor recur_plainly(const Tensors& inputs, Tensor state) {
  const int64_t group = inputs[kValues].size(1) / inputs[kKeys].size(1);
  const auto by_channel = [](const Tensor& tensor, int64_t repeats) {  // tokens of [key width, heads, 1]
    return tensor.repeat_interleave(repeats, 1).transpose(1, 2).unsqueeze(3).unbind();
  };
  const Tensors queries = by_channel(inputs[kQueries], group);
  const Tensors keys = by_channel(inputs[kKeys], group);
  const Tensors decays = by_channel(inputs[kLogDecays].exp(), 1);
  const Tensors values = inputs[kValues].unbind();
  const Tensors strengths = inputs[kStrengths].unbind();
  Tensors rows;
  for (size_t token = 0; token < values.size(); ++token) {
    state = state * decays[token];
    const Tensor written = strengths[token].numel() == 0
                               ? values[token]
                               : strengths[token] * (values[token] - (state * keys[token]).sum(0));
    state = state + keys[token] * written;
    rows.push_back((state * queries[token]).sum(0, /*keepdim=*/true));
  }
  rows.push_back(state);
  return at::cat(rows);
}

constexpr int64_t kTwinBlockTokens = 32;

Tensors block_of(const Tensors& inputs, Range tokens) {
  Tensors block;
  for (const Tensor& input : inputs) block.push_back(rows_of(input.detach(), tokens).to(at::kFloat));
  return block;
}

// Calls visit(tokens, the state before them, their outputs) for each block of a run, and returns the last state.
template <typename Visit>
Tensor sweep(const Tensors& inputs, const Run& run, const Plan& plan, const Visit& visit) {
  Tensor state = run.position > 0 ? plan.initial : at::zeros_like(plan.initial);
  for (const Range tokens : pieces(run.rows, kTwinBlockTokens)) {
    const Tensors parts = recur_plainly(block_of(inputs, tokens), state).tensor_split(Shape{tokens.size()});
    visit(tokens, std::exchange(state, parts[1].clone()), parts[0]);
  }
  return state;
}

Tensor twin_forward(const Tensors& inputs, const Plan& plan) {
  const Tensor out = at::empty(plan.out_shape, float32_like(inputs[kValues]));
  for (size_t run = 0; run < plan.runs.size(); ++run) {
    const Tensor state = sweep(inputs, plan.runs[run], plan, [&](Range tokens, const Tensor&, const Tensor& rows) {
      rows_of(out, tokens).copy_(rows);
    });
    if (plan.state_rows[run] >= 0) out.narrow(0, plan.state_rows[run], state.size(0)).copy_(state);
  }
  return out;
}

Tensors twin_backward(const Tensors& inputs, const Tensor& gradient, const Plan& plan) {
  Tensors gradients;
  for (const Tensor& input : inputs) gradients.push_back(at::zeros(input.sizes(), float32_like(input)));
  for (size_t run = 0; run < plan.runs.size(); ++run) {
    std::vector<std::pair<Range, Tensor>> blocks;
    sweep(inputs, plan.runs[run], plan,
          [&](Range tokens, const Tensor& state, const Tensor&) { blocks.emplace_back(tokens, state); });
    const int64_t state_row = plan.state_rows[run];
    Tensor state_gradient =
        state_row >= 0 ? gradient.narrow(0, state_row, plan.initial.size(0)) : at::zeros_like(plan.initial);
    for (; !blocks.empty(); blocks.pop_back()) {
      const auto& [tokens, state] = blocks.back();
      const at::AutoGradMode recording(true);
      Tensors leaves = block_of(inputs, tokens);
      leaves.push_back(state.detach());
      for (const Tensor& leaf : leaves) leaf.requires_grad_();
      const Tensors parts = gradients_of(recur_plainly(leaves, leaves.back()),
                                         at::cat({rows_of(gradient, tokens), state_gradient}), leaves);
      for (size_t input = 0; input < inputs.size(); ++input) {
        if (parts[input].defined()) rows_of(gradients[input], tokens).copy_(parts[input]);
      }
      state_gradient = parts.back();
    }
  }
  return gradients;
}

void check(const Tensors& inputs, const Plan& plan) {
  const Tensor& keys = inputs[kKeys];
  const Tensor& values = inputs[kValues];
  const auto has_width = [&](const Tensor& tensor, int64_t one, int64_t other) {
    return tensor.sizes().equals(resized(values.sizes(), 2, one)) ||
           tensor.sizes().equals(resized(values.sizes(), 2, other));
  };
  require(inputs[kQueries].sizes() == keys.sizes() && keys.size(0) == values.size(0) &&
              values.size(1) % keys.size(1) == 0 && has_width(inputs[kLogDecays], 1, keys.size(2)) &&
              has_width(inputs[kStrengths], 0, 1) &&
              plan.initial.sizes().equals(resized(values.sizes(), 0, keys.size(2))),
          "recurrence: queries ", inputs[kQueries].sizes(), ", keys ", keys.sizes(), ", values ", values.sizes(),
          ", log decays ", inputs[kLogDecays].sizes(), ", strengths ", inputs[kStrengths].sizes(), " and a state ",
          plan.initial.sizes(), " do not fit");
  check_runs("recurrence", plan.runs, values.size(0), INT64_MAX);
}

}  // namespace

RecurrenceResult recurrence(const RecurrenceInputs& inputs, const Runs& runs, const RecurrenceEnds& ends) {
  const Tensor& values = inputs.values;
  require(inputs.keys.dim() == 3 && values.dim() == 3, "recurrence: keys and values must be [tokens, heads, width]");
  const int64_t tokens = values.size(0);
  const int64_t key_width = inputs.keys.size(2);
  const int64_t kept = std::ssize(ends.kept_runs);
  const Shape state_shape = resized(values.sizes(), 0, key_width);
  Plan plan{runs,
            ends.initial.defined() ? with_contiguous_rows(ends.initial.detach())
                                   : at::zeros(state_shape, float32_like(values)),
            std::vector<int64_t>(runs.size(), -1), resized(values.sizes(), 0, tokens + kept * key_width)};
  for (int64_t slot = 0; slot < kept; ++slot) plan.state_rows.at(ends.kept_runs[slot]) = tokens + slot * key_width;

  Tensors tensors{
      inputs.queries, inputs.keys, values, inputs.log_decays,
      inputs.strengths.defined() ? inputs.strengths : at::empty(resized(values.sizes(), 2, 0), float32_like(values))};
  std::ranges::transform(tensors, tensors.begin(), with_contiguous_rows);
  check(tensors, plan);
  const bool fast = uses_cpu_kernel(values);
  const Tensor rows = differentiable(tensors, [&](const Wanted&) {
    return Recorded{(fast ? kernel_forward : twin_forward)(tensors, plan), tensors,
                    [plan, fast](const Tensors& saved, const Tensor& gradient) {
                      return (fast ? kernel_backward : twin_backward)(saved, gradient, plan);
                    }};
  });
  const Tensors parts = rows.split_with_sizes({tokens, kept * key_width});
  return {kept == 0 ? rows : parts[0], parts[1].unflatten(0, {kept, key_width})};
}

}  // namespace gloam::ops
