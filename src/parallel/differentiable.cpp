#include "parallel/differentiable.h"

#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/custom_function.h>

namespace gloam {
namespace {

using BackwardMany = decltype(RecordedMany::backward);

struct Closure : torch::CustomClassHolder {
  Closure(BackwardMany function, Wanted inputs) : backward(std::move(function)), wanted(std::move(inputs)) {}

  BackwardMany backward;
  Wanted wanted;
};

struct Call {
  const std::function<RecordedMany(const Wanted&)>* forward;
  const Wanted* wanted;
};

struct Operation : torch::autograd::Function<Operation> {
  static Tensors forward(torch::autograd::AutogradContext* context, at::TensorList /*wanted inputs*/, Call call) {
    RecordedMany recorded = (*call.forward)(*call.wanted);
    context->save_for_backward(std::move(recorded.saved));
    context->saved_data["closure"] =
        c10::IValue::make_capsule(c10::make_intrusive<Closure>(std::move(recorded.backward), *call.wanted));
    return recorded.outputs;
  }

  static Tensors backward(torch::autograd::AutogradContext* context, const Tensors& gradients) {
    const auto closure = c10::static_intrusive_pointer_cast<Closure>(context->saved_data["closure"].toCapsule());
    Tensors all = closure->backward(context->get_saved_variables(), gradients);
    Tensors wanted;
    for (size_t input = 0; input < closure->wanted.size(); ++input) {
      if (closure->wanted[input]) wanted.push_back(std::move(all.at(input)));
    }
    wanted.emplace_back();  // for the Call
    return wanted;
  }
};

}  // namespace

Tensors differentiable_many(const Tensors& inputs, const std::function<RecordedMany(const Wanted&)>& forward) {
  Wanted wanted;
  Tensors tracked;
  for (const Tensor& input : inputs) {
    wanted.push_back(at::GradMode::is_enabled() && input.defined() && input.requires_grad());
    if (wanted.back()) tracked.push_back(input);
  }
  if (tracked.empty()) return forward(wanted).outputs;
  return Operation::apply(at::TensorList(tracked), Call{&forward, &wanted});
}

Tensor differentiable(const Tensors& inputs, const std::function<Recorded(const Wanted&)>& forward) {
  const auto as_many = [&](const Wanted& wanted) {
    Recorded one = forward(wanted);
    return RecordedMany{{one.output},
                        std::move(one.saved),
                        [backward = std::move(one.backward)](const Tensors& saved, const Tensors& gradients) {
                          return backward(saved, gradients.front());
                        }};
  };
  return differentiable_many(inputs, as_many).front();
}

Tensor with_adjoint(const Tensor& x, const LinearMap& map, LinearMap adjoint) {
  return differentiable({x}, [&](const Wanted&) {
    return Recorded{map(x), {}, [adjoint = std::move(adjoint)](const Tensors&, const Tensor& gradient) {
                      return Tensors{adjoint(gradient)};
                    }};
  });
}

Tensor recomputed(const Tensors& inputs, const Computation& compute) {
  return differentiable(inputs, [&](const Wanted& wanted) {
    return Recorded{compute(inputs), inputs, [compute, wanted](const Tensors& saved, const Tensor& gradient) {
                      const at::AutoGradMode recording(true);
                      Tensors leaves;
                      for (const Tensor& input : saved) {
                        leaves.push_back(input.detach().requires_grad_(wanted[leaves.size()]));
                      }
                      backpropagate({compute(leaves)}, {gradient});
                      for (Tensor& leaf : leaves) leaf = leaf.grad();
                      return leaves;
                    }};
  });
}

Tensors gradients_of(const Tensor& output, const Tensor& output_gradient, const Tensors& inputs) {
  return torch::autograd::grad({output}, inputs, {output_gradient}, /*retain_graph=*/false, /*create_graph=*/false,
                               /*allow_unused=*/true);
}

void backpropagate(const Tensors& outputs, const Tensors& output_gradients) {
  torch::autograd::backward(outputs, output_gradients);
}

}  // namespace gloam
