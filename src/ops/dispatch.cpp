#include "ops/dispatch.h"

#include "kernels/cpu/rowwise.h"
#include "ops/gpu/rowwise.h"
#include "ops/scatter.h"
#include "ops/views.h"
#include "parallel/differentiable.h"

namespace gloam::ops {

Dispatch::Dispatch(const Backend& backend, const Tensor& experts) : backend_(backend) {
  std::tie(expert_of_slot_, choice_of_slot_) = experts.flatten().sort(/*stable=*/true, /*dim=*/0, /*descending=*/false);
  const Tensor slots = at::arange(experts.numel(), experts.options());
  slot_of_choice_ = scatter_distinct(at::empty_like(slots), 0, choice_of_slot_, slots).view(experts.sizes());
}

// Unlike bincount, this does not read its input's maximum on the host.
Tensor Dispatch::borders(int64_t experts) const {
  return at::searchsorted(expert_of_slot_, at::arange(experts + 1, expert_of_slot_.options()));
}

Tensor Dispatch::spread(const Tensor& x) const {
  return with_adjoint(x, std::bind_front(&Dispatch::copy_to_slots, this),
                      std::bind_front(&Dispatch::sum_over_slots, *this));
}

Tensor Dispatch::by_slot(const Tensor& values) const {
  const auto in_order = [](const Tensor& order) -> LinearMap {
    return [order](const Tensor& all) { return all.index_select(0, order); };
  };
  return with_adjoint(values.flatten(), in_order(choice_of_slot_), in_order(slot_of_choice_.flatten()));
}

Tensor Dispatch::collect(const Tensor& x) const {
  return with_adjoint(x, std::bind_front(&Dispatch::sum_over_slots, this),
                      std::bind_front(&Dispatch::copy_to_slots, *this));
}

Tensor Dispatch::copy_to_slots(const Tensor& x) const {
  if (const auto rows = backend_.uses_gpu_kernel(x) ? gpu_copy_to_slots(x, slot_of_choice_) : std::nullopt) {
    return *rows;
  }
  return x.index_select(0, choice_of_slot_.floor_divide(slot_of_choice_.size(1)));
}

Tensor Dispatch::sum_over_slots(const Tensor& x) const {
  if (const auto sums = backend_.uses_gpu_kernel(x) ? gpu_sum_over_slots(x, slot_of_choice_) : std::nullopt) {
    return *sums;
  }
  if (!backend_.uses_cpu_kernel(x)) {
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
