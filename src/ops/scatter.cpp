#include "ops/scatter.h"

#include <c10/util/ScopeExit.h>

#include "parallel/differentiable.h"

namespace gloam::ops {

Tensor scatter_distinct(const Tensor& into, int64_t dimension, const Tensor& places, const Tensor& values) {
  at::Context& context = at::globalContext();
  const auto restore = c10::make_scope_exit(
      [&, was_on = context.deterministicAlgorithms(), only_warned = context.deterministicAlgorithmsWarnOnly()] {
        context.setDeterministicAlgorithms(was_on, only_warned);
      });
  context.setDeterministicAlgorithms(false, false);
  return into.scatter_(dimension, places, values);
}

void scatter_rows(const Tensor& into, const Tensor& rows, const Tensor& values) {
  if (into.is_cpu()) {
    into.index_copy_(0, rows, values);
  } else if (values.numel() > 0) {
    scatter_distinct(into, 0, rows.view(resized(Shape(values.dim(), 1), 0, -1)).expand_as(values), values);
  }
}

Tensor gather_distinct(const Tensor& matrix, const Tensor& columns) {
  return with_adjoint(
      matrix, [&](const Tensor& all) { return all.gather(1, columns); },
      [columns, shape = matrix.sizes().vec()](const Tensor& some) {
        return scatter_distinct(some.new_zeros(shape), 1, columns, some);
      });
}

}  // namespace gloam::ops
