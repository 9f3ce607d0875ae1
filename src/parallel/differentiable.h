// Gives a computation a hand-written backward pass. It is the only door to autograd's custom functions, whose headers
// and templates cost seconds in every file that uses them.
#pragma once

#include <functional>

#include "tensor/tensor.h"

namespace gloam {

// Takes what the forward pass saved and the output's gradient. Returns a gradient for each input, of which those
// that are not wanted may be undefined.
using Backward = std::function<Tensors(const Tensors& saved, const Tensor& gradient)>;

struct Recorded {
  Tensor output;
  Tensors saved;  // freed when the backward pass has run, unlike what `backward` captures
  Backward backward;
};

// For each input, whether its gradient will be asked for.
using Wanted = std::vector<bool>;

// Runs `forward` with autograd off. Inputs may be undefined.
Tensor differentiable(const Tensors& inputs, const std::function<Recorded(const Wanted&)>& forward);

// The same for several outputs, each of which has a gradient.
struct RecordedMany {
  Tensors outputs;
  Tensors saved;
  std::function<Tensors(const Tensors& saved, const Tensors& gradients)> backward;
};
Tensors differentiable_many(const Tensors& inputs, const std::function<RecordedMany(const Wanted&)>& forward);

// A linear map whose backward pass is its adjoint, and needs nothing saved.
using LinearMap = std::function<Tensor(const Tensor&)>;
Tensor with_adjoint(const Tensor& x, const LinearMap& map, LinearMap adjoint);

// Keeps only the inputs, and computes again in the backward pass. Trained weights that `compute` uses get their
// gradients then too, provided that some input wants one.
using Computation = std::function<Tensor(const Tensors&)>;
Tensor recomputed(const Tensors& inputs, const Computation& compute);

// The gradients of `inputs`, undefined for those that `output` does not depend on.
Tensors gradients_of(const Tensor& output, const Tensor& output_gradient, const Tensors& inputs);

// Adds to the gradient of every leaf that `outputs` depend on.
void backpropagate(const Tensors& outputs, const Tensors& output_gradients);

}  // namespace gloam
