#include "ops/recurrence.h"

#include "base/error.h"
#include "kernels/cpu/recurrence.h"
#include "ops/gpu/recurrence.h"
#include "ops/reference/recurrence.h"
#include "ops/scatter.h"
#include "ops/views.h"
#include "parallel/differentiable.h"

namespace gloam::ops {
namespace {

kernels::RecurrenceInputs inputs_view(const Tensors& inputs) {
  return {heads_view(inputs[kQueries]), heads_view(inputs[kKeys]), heads_view(inputs[kValues]),
          heads_view(inputs[kLogDecays]), heads_view(inputs[kBetas])};
}

kernels::Recurrence problem_view(const Tensors& inputs, const RecurrencePlan& plan, const Tensor& out) {
  return {inputs_view(inputs), plan.runs, heads_view(plan.initial), plan.state_rows, heads_view(out)};
}

Tensor kernel_forward(const Tensors& inputs, const RecurrencePlan& plan) {
  const Tensor out = at::empty(plan.out_shape, float32_like(inputs[kValues]));
  kernels::recur(problem_view(inputs, plan, out));
  return out;
}

Tensors kernel_backward(const Tensors& inputs, const Tensor& gradient, const RecurrencePlan& plan) {
  const int64_t heads = inputs[kValues].size(1);
  Tensors gradients;
  for (const Tensor& input : inputs) {
    gradients.push_back(
        at::empty(resized(input.sizes(), 1, heads), input.size(1) == heads ? input.options() : float32_like(input)));
  }
  const Tensor incoming = with_contiguous_rows(gradient);
  kernels::recur_backward(problem_view(inputs, plan, incoming), inputs_view(gradients));
  for (const RecurrenceInput shared : {kQueries, kKeys}) {
    if (inputs[shared].size(1) != heads) {
      gradients[shared] = gradients[shared].unflatten(1, {inputs[shared].size(1), -1}).sum(2);
    }
  }
  return gradients;
}

RecurrenceMethod choose_method(const Backend& backend, const Tensors& inputs) {
  const Tensor& values = inputs[kValues];
  if (backend.uses_cpu_kernel(values)) return {kernel_forward, kernel_backward};
  if (values.is_cpu()) return reference_by_tokens();
  return backend.uses_gpu_kernel(values) ? gpu_recurrence(inputs).value_or(reference_by_chunks())
                                         : reference_by_chunks();
}

Tensors in_order(const RecurrenceInputs& inputs) {
  const Tensor& values = inputs.values;
  require(inputs.keys.dim() == 3 && values.dim() == 3, "recurrence: keys and values must be [tokens, heads, width]");
  Tensors tensors{
      inputs.queries, inputs.keys, values, inputs.log_decays,
      inputs.betas.defined() ? inputs.betas : at::empty(resized(values.sizes(), 2, 0), float32_like(values))};
  std::ranges::transform(tensors, tensors.begin(), with_contiguous_rows);
  return tensors;
}

Tensor step_reference(const RecurrenceInputs& inputs, const Tensor& states, const Tensor& slots) {
  const auto by_head = [&](const Tensor& shared) {  // [tokens, heads, 1, key width]
    const int64_t group = states.size(1) / shared.size(1);
    return shared.to(at::kFloat).unsqueeze(2).expand({-1, -1, group, -1}).flatten(1, 2).unsqueeze(2);
  };
  const Tensor keys = by_head(inputs.keys);
  const Tensor state = states.index_select(0, slots).mul_(inputs.log_decays.exp().unsqueeze(3));
  Tensor update = inputs.values.to(at::kFloat).unsqueeze(2);
  if (inputs.betas.defined()) update = (update - keys.matmul(state)) * inputs.betas.unsqueeze(3);
  scatter_rows(states, slots, state.addcmul_(keys.mT(), update));
  return by_head(inputs.queries).matmul(state).squeeze(2);
}

// A GPU's kernels for the delta rule want keys for each head, and a decay for each of their channels.
void spread_as_in_kda(Tensors& inputs) {
  const int64_t heads = inputs[kValues].size(1);
  for (const RecurrenceInput shared : {kQueries, kKeys}) {
    const int64_t group = heads / inputs[shared].size(1);
    if (group > 1) inputs[shared] = inputs[shared].unsqueeze(2).expand({-1, -1, group, -1}).contiguous().flatten(1, 2);
  }
  if (inputs[kLogDecays].size(2) == 1) {
    inputs[kLogDecays] = inputs[kLogDecays].expand(inputs[kKeys].sizes()).contiguous();
  }
}

void check(const Tensors& inputs, const Tensor& state) {
  const Tensor& keys = inputs[kKeys];
  const Tensor& values = inputs[kValues];
  const auto has_width = [&](const Tensor& tensor, int64_t one, int64_t other) {
    return tensor.sizes().equals(resized(values.sizes(), 2, one)) ||
           tensor.sizes().equals(resized(values.sizes(), 2, other));
  };
  require(inputs[kQueries].sizes() == keys.sizes() && keys.size(0) == values.size(0) &&
              values.size(1) % keys.size(1) == 0 && has_width(inputs[kLogDecays], 1, keys.size(2)) &&
              has_width(inputs[kBetas], 0, 1) && state.sizes().equals(resized(values.sizes(), 0, keys.size(2))),
          "recurrence: queries ", inputs[kQueries].sizes(), ", keys ", keys.sizes(), ", values ", values.sizes(),
          ", log decays ", inputs[kLogDecays].sizes(), ", betas ", inputs[kBetas].sizes(), " and a state ",
          state.sizes(), " do not fit");
}

}  // namespace

RecurrenceResult recurrence(const Backend& backend, const RecurrenceInputs& inputs, const Runs& runs,
                            const RecurrenceEnds& ends) {
  const Tensor& values = inputs.values;
  Tensors tensors = in_order(inputs);
  const int64_t tokens = values.size(0);
  const int64_t key_width = inputs.keys.size(2);
  const int64_t kept = std::ssize(ends.kept_runs);
  const Shape state_shape = resized(values.sizes(), 0, key_width);
  RecurrencePlan plan{runs,
                      ends.initial.defined() ? with_contiguous_rows(ends.initial.detach())
                                             : at::zeros(state_shape, float32_like(values)),
                      std::vector<int64_t>(runs.size(), -1), resized(values.sizes(), 0, tokens + kept * key_width)};
  for (int64_t slot = 0; slot < kept; ++slot) plan.state_rows.at(ends.kept_runs[slot]) = tokens + slot * key_width;

  check(tensors, plan.initial);
  check_runs("recurrence", runs, tokens, INT64_MAX);
  if (backend.uses_gpu_kernel(values) && inputs.betas.defined()) spread_as_in_kda(tensors);
  const RecurrenceMethod method = choose_method(backend, tensors);
  const Tensor rows = differentiable(tensors, [&](const Wanted&) {
    return Recorded{method.forward(tensors, plan), tensors,
                    [plan, method](const Tensors& saved, const Tensor& gradient) {
                      return method.backward(saved, gradient, plan);
                    }};
  });
  const Tensors parts = rows.split_with_sizes({tokens, kept * key_width});
  return {kept == 0 ? rows : parts[0], parts[1].unflatten(0, {kept, key_width})};
}

Tensor recurrence_step(const Backend& backend, const RecurrenceInputs& inputs, const Tensor& states,
                       const std::vector<int64_t>& slots) {
  const Tensors tensors = in_order(inputs);
  check(tensors, states[0].transpose(0, 1));
  const auto is_slot = [&](int64_t slot) { return 0 <= slot && slot < states.size(0); };
  require(states.is_contiguous() && std::ssize(slots) == inputs.values.size(0) && std::ranges::all_of(slots, is_slot),
          "recurrence: each token needs a slot among the ", states.size(0), " contiguous states");
  Tensor out = at::empty(inputs.values.sizes(), states.options());
  if (slots.empty()) return out;
  if (!backend.uses_cpu_kernel(states)) return step_reference(inputs, states, index_tensor(slots, states.device()));
  kernels::recur_one_token(inputs_view(tensors), states.data_ptr<float>(), slots, heads_view(out));
  return out;
}

}  // namespace gloam::ops
