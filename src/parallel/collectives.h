// Differentiable collectives. Each one's backward pass is its exact adjoint, with no exception for replicated values.
//
// So wherever several ranks hold copies of one tensor, be it an activation or a parameter, each holds a *part* of its
// gradient, and the gradient is the sum of those parts. That one rule replaces every list of which gradients to reduce.
#pragma once

#include "parallel/group.h"

namespace gloam::collectives {

Tensor all_reduce(const Tensor& x, const Group& group);
Tensor all_gather(const Tensor& rows, const Group& group, const Counts& counts);
Tensor reduce_scatter(const Tensor& rows, const Group& group, const Counts& counts);
Tensor all_to_all(const Tensor& rows, const Group& group, const Counts& sent, const Counts& received);

}  // namespace gloam::collectives
