#include "device/parking.h"

#include "gpu/on_gpu.h"

namespace gloam::test {
namespace {

// On a card the arithmetic lags far behind the host, and each freed tensor's memory is wanted again at once.
TEST(Parking, BringsBackWhatWasParkedWhileItsMemoryIsReused) {
  const int64_t elements = on_real_card() ? int64_t{1} << 24 : 1000;
  const at::TensorOptions on_card = at::device(gpu()->device()).dtype(at::kFloat);
  Parking parking(gpu()->device());
  Tensors parked;
  for (int64_t layer = 0; layer < 8; ++layer) {
    parked.push_back(parking.park(at::full({elements}, layer, on_card)));
    at::full({elements}, -1, on_card);
  }
  Tensors errors;
  while (!parked.empty()) {
    at::full({elements}, -1, on_card);
    Tensor absent;
    parking.hand_over(parking.start_fetch({&parked.back(), &absent}));
    EXPECT_FALSE(absent.defined());
    EXPECT_EQ(parked.back().device(), gpu()->device());
    errors.push_back((parked.back() - (std::ssize(parked) - 1)).abs().max());
    parked.pop_back();
  }
  EXPECT_EQ(at::stack(errors).max().item<float>(), 0);
}

}  // namespace
}  // namespace gloam::test
