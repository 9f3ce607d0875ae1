#include "ops/dispatch.h"

#include "kernels/cpu/rowwise.h"
#include "ops/backend.h"
#include "ops/views.h"
#include "parallel/differentiable.h"

namespace gloam::ops {

Dispatch::Dispatch(const Tensor& experts)
    : experts_(experts),
      choice_of_slot_(experts.flatten().argsort(/*stable=*/true, /*dim=*/0, /*descending=*/false)),
      slot_of_choice_(choice_of_slot_.argsort().view(experts.sizes())) {}

// Unlike bincount, this does not read its input's maximum on the host.
Tensor Dispatch::loads(int64_t experts) const {
  return at::searchsorted(by_slot(experts_), at::arange(experts + 1, experts_.options())).diff();
}

Tensor Dispatch::spread(const Tensor& x) const {
  return with_adjoint(x, std::bind_front(&Dispatch::copy_to_slots, this),
                      std::bind_front(&Dispatch::sum_over_slots, *this));
}

Tensor Dispatch::by_slot(const Tensor& values) const { return values.flatten().index_select(0, choice_of_slot_); }

Tensor Dispatch::collect(const Tensor& x) const {
  return with_adjoint(x, std::bind_front(&Dispatch::sum_over_slots, this),
                      std::bind_front(&Dispatch::copy_to_slots, *this));
}

Tensor Dispatch::copy_to_slots(const Tensor& x) const {
  return x.index_select(0, choice_of_slot_.floor_divide(slot_of_choice_.size(1)));
}

Tensor Dispatch::sum_over_slots(const Tensor& x) const {
  if (!uses_cpu_kernel(x)) {
    const Tensor by_token = x.index_select(0, slot_of_choice_.flatten()).unflatten(0, slot_of_choice_.sizes());
    return by_token.sum(1, /*keepdim=*/false, at::kFloat).to(x.scalar_type());
  }
  const Tensor input = with_contiguous_rows(x);
  const Tensor sums = at::empty({slot_of_choice_.size(0), x.size(1)}, x.options());
  kernels::sum_rows(matrix_view(input), slot_of_choice_.const_data_ptr<int64_t>(), slot_of_choice_.size(1),
                    matrix_view(sums));
  return sums;
}

}  // namespace gloam::ops
