// A kernel proves itself on the user's card, at the run's own sizes, before its first result is used.
#pragma once

#include <functional>
#include <string>

#include "ops/backend.h"

namespace gloam::ops {

// Bfloat16 operands and a bfloat16 result leave errors of a few 2^-9.
inline constexpr double kProofTolerance = 0.02;

// The first time that it is given `what` ("sparse attention with 64 heads"), measures the error. If that is too large,
// or a kernel does not start, it warns and steps down: from Hopper's kernels to those for any card, and from those to
// the reference. Returns false if it has come to that.
//
// The operation may call this itself: the calls that the measurement causes return true at once.
[[nodiscard]] bool prove_once(const std::string& what, const std::function<double()>& error,
                              double tolerance = kProofTolerance);

// Normal values on the GPU, the same every time for one shape and seed.
Tensor proof_noise(const Shape& shape, at::ScalarType type, uint64_t seed);

using Operation = std::function<Tensor(const Backend& backend, const Tensors& inputs)>;

// The largest relative error, in the 2-norm, of an operation's result and of its gradients, against its reference's.
double error_against_reference(const Operation& operation, const Tensors& inputs);

}  // namespace gloam::ops
