#include "ops/gpu/multiply.h"

#include "gpu/on_gpu.h"
#include "kernels/cuda/dequantize.h"
#include "ops/gpu/proof.h"
#include "ops/linear.h"

namespace gloam::test {
namespace {

Stored on_gpu(Stored matrix) {
  matrix.values = to_gpu(matrix.values);
  if (matrix.scales.defined()) matrix.scales = to_gpu(matrix.scales);
  return matrix;
}

TEST(Dequantize, GivesEveryCodeTimesItsScale) {
  Stored matrix(at::arange(264 * 400).remainder(257).to(at::kByte).view({264, 400}).view(at::kFloat8_e4m3fn));
  matrix.block = {128, 128};
  matrix.scales = at::rand({3, 4}) * 0.01;
  const Stored moved = on_gpu(matrix);
  for (const auto& [rows, columns] :
       {std::pair<Range, Range>({0, 264}, {0, 400}), {{100, 131}, {120, 264}}, {{7, 8}, {3, 260}}}) {
    const auto cut = [rows = rows, columns = columns](const Stored& whole) {
      return whole.slice(0, rows).slice(1, columns);
    };
    const Tensor right = cut(matrix).to_float32().to(at::kBFloat16).nan_to_num(7);
    EXPECT_TRUE(is_close(ops::to_bfloat16(cut(moved)).cpu().nan_to_num(7), right, kExact));
    EXPECT_TRUE(is_close(ops::to_bfloat16(cut(moved).transposed()).cpu().nan_to_num(7), right.t(), kExact));
  }
  expect_launches({kernels::cuda::Dequantize::kName}, [&] { ops::to_bfloat16(moved); });
}

// The inputs are x, A and B, and then W if it trains.
void expect_like_twin(const Shape& x, const std::function<Tensor(const Tensor&, const ops::Weight&)>& product) {
  constexpr int64_t kOutputs = 288;  // 4 heads of 72
  const Tensor matrix = at::randn({kOutputs, 160});
  for (const Stored& base : {quantize(matrix, {128, 128}), Stored(matrix.to(at::kBFloat16)), Stored(matrix)}) {
    SCOPED_TRACE(base.values.scalar_type());
    const Stored frozen = on_gpu(base);
    Tensors inputs{gpu_noise(x), to_gpu(at::randn({6, 160})), to_gpu(at::randn({kOutputs, 6}))};
    if (base.values.scalar_type() == at::kFloat) inputs.push_back(frozen.values);
    const auto adapted = [&](const Tensors& in) {
      return product(in[0], {in.size() > 3 ? Stored(in[3]) : frozen, in[1], in[2], 0.5});
    };
    EXPECT_LT(ops::error_against_twin(adapted, inputs), 0x1p-7);
  }
}

TEST(Products, ProjectWithAdapters) {
  expect_like_twin({37, 160}, [](const Tensor& x, const ops::Weight& weight) { return ops::linear(x, weight); });
  expect_like_twin({37, 160},
                   [](const Tensor& x, const ops::Weight& weight) { return ops::linear(x, weight, at::kFloat); });
}

TEST(Products, AbsorbAndExpandByHead) {
  expect_like_twin({37, 4, 40},
                   [](const Tensor& x, const ops::Weight& weight) { return ops::absorb(x, weight, {0, 40}); });
  expect_like_twin({37, 4, 160},
                   [](const Tensor& x, const ops::Weight& weight) { return ops::expand(x, weight, {40, 72}); });
}

TEST(Products, TakeGroupsOfAnySize) {
  expect_like_twin({37, 160}, [](const Tensor& x, const ops::Weight& weight) {
    return ops::grouped_linear(x, {weight, weight, weight}, {30, 0, 7});
  });
  expect_like_twin({36, 160}, [](const Tensor& x, const ops::Weight& weight) {
    return ops::grouped_linear(x, {weight, weight}, {18, 18});
  });
}

}  // namespace
}  // namespace gloam::test
