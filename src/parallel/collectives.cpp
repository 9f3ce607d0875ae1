#include "parallel/collectives.h"

#include "parallel/differentiable.h"

namespace gloam::collectives {
namespace {

LinearMap gathering(const Group& group, const Counts& counts) {
  return [=](const Tensor& rows) { return group.all_gather(rows, counts); };
}

LinearMap scattering(const Group& group, const Counts& counts) {
  return [=](const Tensor& rows) { return group.reduce_scatter(rows, counts); };
}

LinearMap exchanging(const Group& group, const Counts& from_here, const Counts& to_here) {
  return [=](const Tensor& rows) { return group.all_to_all(rows, from_here, to_here); };
}

}  // namespace

Tensor all_reduce(const Tensor& x, const Group& group) {
  if (group.alone()) return x;
  const LinearMap sum = [group](const Tensor& part) { return group.all_reduce(part); };
  return with_adjoint(x, sum, sum);
}

Tensor all_gather(const Tensor& rows, const Group& group, const Counts& counts) {
  return group.alone() ? rows : with_adjoint(rows, gathering(group, counts), scattering(group, counts));
}

Tensor reduce_scatter(const Tensor& rows, const Group& group, const Counts& counts) {
  return group.alone() ? rows : with_adjoint(rows, scattering(group, counts), gathering(group, counts));
}

Tensor all_to_all(const Tensor& rows, const Group& group, const Counts& sent, const Counts& received) {
  return group.alone() ? rows
                       : with_adjoint(rows, exchanging(group, sent, received), exchanging(group, received, sent));
}

}  // namespace gloam::collectives
