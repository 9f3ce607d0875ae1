#include "ops/dispatch.h"
#include "ops/gpu/rows.h"
#include "ops/gpu/rowwise.h"

namespace gloam::ops {
namespace {

cuda::Slots slots_problem(const Tensor& by_token, const Tensor& by_slot, const Tensor& slots) {
  return {extent_of(by_token), slots.size(1), device_data<int64_t>(slots), any_rows(by_token), any_rows(by_slot)};
}

// Each of the two is the other's backward pass.
bool has_slot_kernels(const Tensor& x) {
  const auto error = [&] {
    const Tensor experts = proof_noise({kProofRows, 8}, at::kFloat, 1).argsort(int64_t{1}).narrow(1, 0, 3);
    return error_against_reference(
        [&](const Backend& backend, const Tensors& in) { return Dispatch(backend, experts).spread(in[0]); },
        {rows_of_noise(x, 2)});
  };
  return is_proven(cuda::CopyToSlots{{extent_of(x)}}, concat("dispatching tokens of ", x.size(1), " channels"), error);
}

}  // namespace

std::optional<Tensor> gpu_copy_to_slots(const Tensor& x, const Tensor& slots) {
  if (!has_slot_kernels(x)) return {};
  const Tensor input = aligned_rows(x);
  Tensor out = x.new_empty({slots.numel(), x.size(1)});
  gpu()->launch(cuda::CopyToSlots{slots_problem(input, out, slots)});
  return out;
}

std::optional<Tensor> gpu_sum_over_slots(const Tensor& x, const Tensor& slots) {
  if (!has_slot_kernels(x)) return {};
  const Tensor input = aligned_rows(x);
  Tensor out = x.new_empty({slots.size(0), x.size(1)});
  gpu()->launch(cuda::SumOverSlots{slots_problem(out, input, slots)});
  return out;
}

}  // namespace gloam::ops
