#include "nibbles.h"

#include <gtest/gtest.h>

#include "ops/matmul.h"
#include "ops/precision/float8.h"
#include "ops/precision/nibbles.h"

namespace gloam::test {
namespace {

TEST(NibblesKernel, DecodesAnyPartAsTheReferenceDecodesTheWhole) {
  for (const Stored& matrix : every_kind_of_nibbles(72)) {
    const Tensor whole = matrix.to_float32();
    for (const auto& [rows, columns] :
         {std::pair<Range, Range>({0, 72}, {0, 96}), {{8, 40}, {32, 64}}, {{3, 70}, {5, 91}}, {{13, 14}, {41, 42}}}) {
      const Stored part = matrix.slice(0, rows).slice(1, columns);
      const Tensor right = slice_of(rows_of(whole, rows), 1, columns);
      EXPECT_TRUE(part.to_float32().equal(right));
      EXPECT_TRUE(ops::converted(part, at::kFloat).equal(right));
      EXPECT_TRUE(ops::converted(part.transposed(), at::kFloat).equal(right.t()));
      const Range second{rows.size() / 2, rows.size()};
      EXPECT_TRUE(ops::converted(part.transposed().slice(1, second), at::kFloat).equal(rows_of(right, second).t()));
    }
  }
}

// Each number of rows takes another path through the matmul.
TEST(NibblesKernel, MatmulsTakeThemEitherWay) {
  for (const Stored& matrix : every_kind_of_nibbles(600)) {
    for (const Stored& right : {matrix, matrix.transposed()}) {
      for (const int64_t rows : {1, 9, 50}) {
        const Tensor left = at::randn({rows, right.shape()[0]});
        const Tensor out = at::empty({rows, right.shape()[1]});
        ops::run_matmuls(ops::kFloat32Kernels, {{out, {{left, right}}}});
        const Tensor expected = left.mm(right.to_float32());
        EXPECT_LT((out - expected).norm().item<double>(), 1e-5 * expected.norm().item<double>());
      }
    }
  }
}

TEST(Nibbles, ZerosAndTinyGroupsRoundToZero) {
  const Tensor matrix = at::cat({at::zeros({1, 32}), at::full({1, 32}, 1e-30), at::full({1, 32}, 6.0)});
  for (const Stored& codes : {ops::to_int4(matrix, 32), ops::to_nvfp4(matrix, 16, 6)}) {
    EXPECT_TRUE(codes.to_float32().allclose(matrix, 0.07, 1e-20));
  }
  EXPECT_FALSE(ops::to_nvfp4(at::zeros({1, 16}), 16, 0).to_float32().any().item<bool>());
}

}  // namespace
}  // namespace gloam::test
