#include "ops/dispatch.h"

#include "checks.h"
#include "inputs.h"

namespace gloam::test {
namespace {

constexpr int64_t kChoices = 3;

Tensor random_experts(int64_t tokens) { return at::rand({tokens, 8}).argsort(int64_t{1}).narrow(1, 0, kChoices); }

GLOAM_SUITE_FOR_EACH_TYPE(DispatchKernel);

TEST_P(DispatchKernel, OrdersSlotsByExpertAndThenByToken) {
  const Tensor experts = index_tensor({2, 0, 0, 1, 2, 1}).view({3, 2});
  const ops::Dispatch dispatch(kFloat32Kernels, experts);
  EXPECT_EQ(to_vector(dispatch.by_slot(experts)), (Shape{0, 0, 1, 1, 2, 2}));
  EXPECT_EQ(to_vector(dispatch.spread(at::arange(3, type()).unsqueeze(1))), (Shape{0, 1, 1, 2, 0, 2}));
  EXPECT_EQ(to_vector(dispatch.collect(at::arange(6, type()).unsqueeze(1))), (Shape{0 + 4, 1 + 2, 3 + 5}));
}

TEST_P(DispatchKernel, MatchesAutograd) {
  constexpr int64_t kWidth = 37;
  for (const int64_t tokens : {0, 1, 500}) {
    const Tensor experts = random_experts(tokens);
    const Tensor token_of_slot =
        ops::Dispatch(kFloat32Kernels, experts).by_slot(at::arange(tokens).unsqueeze(1).expand({tokens, kChoices}));
    expect_matches_float64(
        [&](const ops::Backend& backend, const Tensors& in) { return ops::Dispatch(backend, experts).spread(in[0]); },
        [&](const Tensors& in) { return in[0].index_select(0, token_of_slot); }, {noise({tokens, kWidth}, type())});
    expect_matches_float64(
        [&](const ops::Backend& backend, const Tensors& in) { return ops::Dispatch(backend, experts).collect(in[0]); },
        [&](const Tensors& in) { return in[0].new_zeros({tokens, kWidth}).index_add(0, token_of_slot, in[0]); },
        {noise({tokens * kChoices, kWidth}, type())});
  }
}

TEST_P(DispatchKernel, GivesTheSameBitsOnAnyThreads) {
  const Tensor experts = random_experts(500);
  expect_same_bits_on_any_threads(
      [&](const ops::Backend& backend, const Tensors& in) {
        const ops::Dispatch dispatch(backend, experts);
        return dispatch.collect(dispatch.spread(in[0]) * in[1]);
      },
      {noise({500, 200}, type()), noise({500 * kChoices, 200}, type())});
}

}  // namespace
}  // namespace gloam::test
