#include "ops/matmul.h"

#include <sys/mman.h>

#include "base/error.h"
#include "checks.h"
#include "inputs.h"
#include "kernels/cpu/bfloat16_pairs.h"
#include "ops/matrix_unit.h"
#include "ops/views.h"

namespace gloam::test {
namespace {

constexpr std::array kOperandTypes = {at::kFloat, at::kBFloat16, at::kHalf, at::kFloat8_e4m3fn};

Stored operand(int64_t rows, int64_t columns, at::ScalarType type, bool transposed = false) {
  const Shape shape = transposed ? Shape{columns, rows} : Shape{rows, columns};
  const Stored stored = type == at::kFloat8_e4m3fn ? quantize(at::randn(shape), {16, 24}) : noise(shape, type);
  return transposed ? stored.transposed() : stored;
}

Tensor matmul_of(const Stored& left, const Stored& right, at::ScalarType type = at::kFloat,
                 const ops::Backend& backend = kFloat32Kernels) {
  const Tensor out = at::empty({left.values.size(0), right.values.size(1)}, type);
  ops::run_matmuls(backend, {{out, {{left, right}}}});
  return out;
}

void expect_matmul_matches_reference(const ops::Matmul& matmul) {
  ops::Matmul reference = matmul;
  reference.out = matmul.out.clone();
  ops::run_matmuls(kFloat32Kernels, {matmul});
  ops::run_matmuls(kReferenceKernels, {reference});
  EXPECT_TRUE(is_close(matmul.out, reference.out, rounded_once(reference.out.scalar_type())));
}

// A matmul with the identity shows what the kernel reads: on either side, as it is stored and transposed.
void expect_read_exactly(const Stored& matrix, const Tensor& values, const ops::Backend& backend = kFloat32Kernels) {
  const auto times = [&](const Stored& left, const Stored& right) {
    return matmul_of(left, right, at::kFloat, backend);
  };
  const Tensor rows = at::eye(values.size(0));
  const Tensor columns = at::eye(values.size(1));
  EXPECT_TRUE(is_close(times(rows, matrix), values, kExact));
  EXPECT_TRUE(is_close(times(matrix, columns), values, kExact));
  EXPECT_TRUE(is_close(times(columns, matrix.transposed()), values.t(), kExact));
  EXPECT_TRUE(is_close(times(matrix.transposed(), rows), values.t(), kExact));
  // A single row takes a path of its own.
  EXPECT_TRUE(is_close(times(rows_of(columns, {2, 3}), matrix.transposed()), rows_of(values.t(), {2, 3}), kExact));
}

GLOAM_SUITE_FOR_EACH_TYPE(MatmulKernel);

TEST_P(MatmulKernel, TakesEveryElementTypeInEveryLayout) {
  for (const at::ScalarType left : kOperandTypes) {
    for (const at::ScalarType right : kOperandTypes) {
      for (const int64_t layout : {0, 1, 2, 3}) {
        for (const int64_t rows : {1, 9, 53}) {
          SCOPED_TRACE(concat(rows, " rows of ", left, " times ", right, " in layout ", layout));
          expect_matmul_matches_reference(
              {noise({rows, 83}, type()),
               {{operand(rows, 70, left, layout % 2 == 1), operand(70, 83, right, layout >= 2)}}});
        }
      }
    }
  }
}

TEST_P(MatmulKernel, CoversEveryEdgeOfATile) {
  for (int64_t rows = 1; rows <= 40; ++rows) {
    for (const int64_t columns : {1, 3, 4, 8, 15, 16, 17, 32, 47, 48, 63, 64, 65, 130}) {
      SCOPED_TRACE(concat(rows, " by ", columns));
      const Stored right = operand(19, columns, type(), /*transposed=*/columns % 3 == 0);
      expect_matmul_matches_reference({noise({rows, columns}, type()), {{operand(rows, 19, type()), right}}});
    }
  }
}

TEST_P(MatmulKernel, SumsTermsAcrossBlocksAndAccumulates) {
  for (const auto [rows, depth, columns] :
       {std::array{1700, 40, 70}, {100, 1100, 600}, {16, 900, 300}, {1, 2100, 530}, {40, 2100, 16}}) {
    for (const bool transposed : {false, true}) {
      for (const bool accumulate : {false, true}) {
        SCOPED_TRACE(
            concat(rows, " by ", depth, " by ", columns, ", transposed ", transposed, ", adding ", accumulate));
        const ops::Term base{operand(rows, depth, type(), transposed), operand(depth, columns, type(), !transposed)};
        const ops::Term low_rank{operand(rows, 5, at::kFloat), operand(5, columns, at::kFloat, transposed)};
        expect_matmul_matches_reference({noise({rows, columns}, type()), {base, low_rank}, accumulate});
      }
    }
  }
}

// As in an adapter's gradient. A right operand of whole vectors is then read where it lies.
TEST_P(MatmulKernel, TakesFewRowsTimesALongOperand) {
  for (const int64_t columns : {32, 40, 528}) {
    SCOPED_TRACE(concat(columns, " columns"));
    const Stored left = operand(16, 700, type(), /*transposed=*/true);
    const Stored right = noise({700, columns + 5}).narrow(1, 3, columns);
    expect_matmul_matches_reference({noise({16, columns}, type()), {{left, right}}, /*accumulate=*/true});
    expect_same_bits_on_any_threads([&] { return Tensors{matmul_of(left, right, type())}; });
  }
}

TEST_P(MatmulKernel, TakesEmptyExtents) {
  for (const auto [rows, depth, columns] :
       {std::array{0, 5, 7}, {3, 0, 7}, {1, 0, 7}, {30, 0, 7}, {3, 5, 0}, {0, 0, 0}}) {
    for (const bool accumulate : {false, true}) {
      const ops::Term term{operand(rows, depth, type()), operand(depth, columns, type())};
      expect_matmul_matches_reference({noise({rows, columns}, type()), {term}, accumulate});
    }
  }
}

TEST_P(MatmulKernel, WritesNothingBesideItsOutput) {
  const Tensor canvas = at::zeros({15, 90}, type());
  const Tensor out = canvas.narrow(0, 1, 13).narrow(1, 3, 67);
  ops::run_matmuls(kFloat32Kernels, {{out, {{noise({13, 9}), noise({9, 67})}}}});
  out.zero_();
  EXPECT_EQ(canvas.count_nonzero().item<int64_t>(), 0);
}

TEST_P(MatmulKernel, GivesTheSameBitsOnAnyThreads) {
  for (const int64_t rows : {1, 3, 16, 97, 601}) {
    for (const bool transposed : {false, true}) {
      const Stored left = operand(rows, 530, type(), transposed);
      const Stored right = operand(530, 270, type(), !transposed);
      expect_same_bits_on_any_threads([&] { return Tensors{matmul_of(left, right, type())}; });
    }
  }
}

// The operands as the kernel of a bfloat16 run takes them.
Tensor as_multiplied(const Stored& operand) {
  return operand.to_float32().to(kernels::multiplies_pairs() ? at::kBFloat16 : at::kFloat).to(at::kDouble);
}

Tensor bfloat16_matmul(const Stored& left, const Stored& right) {
  return matmul_of(left, right, at::kFloat, kBFloat16Kernels);
}

TEST(BFloat16RunKernel, RoundsEachOperandOnceOrNotAtAll) {
  for (const auto [rows, depth, columns] : {std::array{53, 70, 83}, {9, 71, 17}, {110, 1131, 300}, {40, 1, 64}}) {
    for (const at::ScalarType other : kOperandTypes) {
      for (const int64_t form : {0, 1, 2, 3, 4, 5, 6, 7}) {
        SCOPED_TRACE(concat(rows, " by ", depth, " by ", columns, " with ", other, " in form ", form));
        const Stored left = operand(rows, depth, form < 4 ? other : at::kBFloat16, form % 2 == 1);
        const Stored right = operand(depth, columns, form < 4 ? at::kBFloat16 : other, form % 4 >= 2);
        EXPECT_TRUE(is_close(bfloat16_matmul(left, right), as_multiplied(left).mm(as_multiplied(right)), kFloat32Sums));
      }
    }
  }
}

// A cut may start and end in the middle of a word, beside values that must not be read.
TEST(BFloat16RunKernel, ReadsNothingBesideItsOperands) {
  for (const int64_t start : {1, 2}) {
    for (const int64_t depth : {35, 36}) {
      const Tensor rows = at::full({50, 40}, NAN, at::kBFloat16).narrow(1, start, depth).normal_();
      const Tensor exact = rows.to(at::kDouble);
      EXPECT_TRUE(is_close(bfloat16_matmul(rows, rows.t()), exact.mm(exact.t()), kFloat32Sums));
      EXPECT_TRUE(is_close(bfloat16_matmul(rows.t(), rows), exact.t().mm(exact), kFloat32Sums));
    }
  }
}

TEST(BFloat16RunKernel, KeepsFloat32TermsExact) {
  const Tensor values = at::randn({40, 50});
  expect_read_exactly(values, values, kBFloat16Kernels);
}

TEST(BFloat16RunKernel, GivesTheSameBitsOnAnyThreads) {
  for (const bool transposed : {false, true}) {
    const Stored left = operand(601, 1131, at::kBFloat16, transposed);
    const Stored right = operand(1131, 270, at::kFloat8_e4m3fn, !transposed);
    expect_same_bits_on_any_threads([&] { return Tensors{bfloat16_matmul(left, right)}; });
  }
}

TEST(BFloat16RunKernel, TakesTheMatrixUnitOnlyIfItIsRight) {
  ops::prepare_matrix_unit();
  const kernels::MatrixUnit usual = kernels::matrix_unit();
  EXPECT_EQ(usual.multiply != nullptr, std::string_view(kernels::simd().name) == kernels::kMatrixUnitSet);
  if (!kernels::multiplies_pairs()) return;
  using Multiply = void (*)(const kernels::MatrixUnitCall&);
  const Multiply wrong = [](const kernels::MatrixUnitCall& call) { *call.out = 1; };
  const Multiply failing = [](const kernels::MatrixUnitCall& /*call*/) { fail("no such instruction"); };
  for (const Multiply multiply : {wrong, failing}) {
    ops::use_if_right({multiply, [] {}});
    EXPECT_EQ(kernels::matrix_unit().multiply, nullptr);
  }
  kernels::matrix_unit() = usual;
}

// Attention multiplies by all of the padding.
TEST(PanelKernel, IsPaddedWithZerosToWholeVectorsOfAnySet) {
  kernels::Scratch storage;
  std::fill_n(storage.reserve(4096), 4096, NAN);
  const Tensor right = at::ones({5, 3});
  const Tensor out = at::empty({1, kernels::kPadding});
  kernels::multiply_tiles({right.const_data_ptr<float>(), 0}, kernels::pack_panels(ops::matrix_view(right), storage),
                          {out.data_ptr<float>(), 0}, {1, 5, kernels::kPadding}, kernels::Write::kReplace);
  EXPECT_TRUE(is_close(out, at::constant_pad_nd(at::full({1, 3}, 5.0F), {0, kernels::kPadding - 3}), kExact));
}

// Each shape takes a method of its own, and the narrow ones a folded panel.
TEST(BFloat16RunKernel, GivesTheSameBitsOnAnyThreadsInNarrowShapes) {
  for (const at::ScalarType type : {at::kFloat, at::kBFloat16}) {
    for (const auto [rows, depth, columns] :
         {std::array{300, 1101, 13}, {13, 1101, 270}, {2, 90, 270}, {130, 70, 80}}) {
      for (const int64_t layout : {0, 1, 2, 3}) {
        const Stored left = operand(rows, depth, type, layout % 2 == 1);
        const Stored right = operand(depth, columns, type, layout >= 2);
        expect_same_bits_on_any_threads([&] { return Tensors{bfloat16_matmul(left, right)}; });
        EXPECT_TRUE(is_close(bfloat16_matmul(left, right), matmul_of(left, right, at::kFloat, kReferenceKernels),
                             kFloat32Sums));
      }
    }
  }
}

TEST(ElementKernel, ReadsFloat8AsCodeTimesScale) {
  constexpr int64_t kRows = 41;
  constexpr int64_t kColumns = 301;
  const Tensor bytes = at::arange(kRows * kColumns).remainder(256).view({kRows, kColumns});
  // The last blocks are ragged both ways.
  const Stored matrix =
      Stored::float8_blocks(bytes.masked_fill(bytes.remainder(128) == 127, 0).to(at::kByte).view(at::kFloat8_e4m3fn),
                            at::rand({3, 3}) + 0.01, {16, 128});
  const Tensor scales = matrix.scales.repeat_interleave(16, 0).repeat_interleave(128, 1);
  const Tensor values = matrix.values.to(at::kFloat) * scales.narrow(0, 0, kRows).narrow(1, 0, kColumns);
  expect_read_exactly(matrix, values);
  EXPECT_TRUE(is_close(matrix.to_float32(), values, kExact));

  const Range rows{5, 37};
  const Range columns{100, 290};
  const Stored cut = matrix.slice(0, rows).slice(1, columns);
  expect_read_exactly(cut, slice_of(rows_of(values, rows), 1, columns));
  EXPECT_TRUE(is_close(cut.to_float32(), slice_of(rows_of(values, rows), 1, columns), kExact));
}

TEST(ElementKernel, ReadsTheOtherTwoFloat8CodesAsNaN) {
  const Stored matrix = Stored::float8_blocks(
      index_tensor({0x7f, 0xff}).to(at::kByte).view(at::kFloat8_e4m3fn).view({1, 2}), at::ones({1, 2}), {1, 1});
  EXPECT_TRUE(matmul_of(at::ones({1, 1}), matrix).isnan().all().item<bool>());
}

TEST(ElementKernel, ReadsEverySixteenBitValue) {
  for (const at::ScalarType type : {at::kHalf, at::kBFloat16}) {
    const Tensor codes = at::arange(-32768, 32768, at::kShort).view(type).view({1, -1});
    const Tensor read = matmul_of(at::ones({1, 1}), codes);
    EXPECT_TRUE(read.allclose(codes.to(at::kFloat), 0, 0, /*equal_nan=*/true)) << type;
  }
}

TEST(ElementKernel, RoundsToTheNearestEvenBFloat16) {
  const Tensor upper_halves = at::arange(-32768, 32768, at::kInt) * 65536;
  for (const int lower_half : {0x0001, 0x7fff, 0x8000, 0x8001, 0xffff}) {
    const Tensor values = (upper_halves + lower_half).view(at::kFloat).view({1, -1});
    const Tensor rounded = matmul_of(at::ones({1, 1}), values, at::kBFloat16);
    EXPECT_TRUE(rounded.allclose(values.to(at::kBFloat16), 0, 0, /*equal_nan=*/true)) << lower_half;
  }
}

// Only the pages that are touched take memory.
TEST(ElementKernel, IndexesBeyondTwoToThe32) {
  constexpr int64_t kSide = 70'000;
  constexpr size_t kBytes = kSide * kSide * sizeof(at::BFloat16);
  void* memory = mmap(nullptr, kBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (memory == MAP_FAILED) GTEST_SKIP() << "this process may not map " << human_bytes(kBytes);
  madvise(memory, kBytes, MADV_NOHUGEPAGE);
  const Tensor huge = at::from_blob(memory, {kSide, kSide}, [](void* data) { munmap(data, kBytes); }, at::kBFloat16);
  const Tensor tall = huge.slice(0, 0, kSide, 100).narrow(1, kSide - 40, 40);
  ASSERT_GT((tall.size(0) - 1) * tall.stride(0), int64_t{1} << 32U);

  const Tensor values = at::randn(tall.sizes()).to(at::kBFloat16);
  ops::run_matmuls(kFloat32Kernels, {{tall, {{values, at::eye(40)}}}});
  EXPECT_TRUE(is_close(tall, values, kExact));
  expect_read_exactly(tall, values);
}

TEST(Matmul, TheReferenceTakesALargeWeightInParts) {
  const Stored weight = operand(4100, 8201, at::kFloat8_e4m3fn);
  for (const Stored& right : {weight, weight.transposed()}) {
    expect_matmul_matches_reference(
        {at::empty({3, right.values.size(1)}), {{at::randn({3, right.values.size(0)}), right}}});
  }
}

TEST(Matmul, RefusesShapesThatDoNotFit) {
  EXPECT_THROW(ops::run_matmuls(kFloat32Kernels, {{at::empty({2, 3}), {{at::ones({2, 4}), at::ones({5, 3})}}}}), Error);
  EXPECT_THROW(ops::run_matmuls(kFloat32Kernels, {{at::empty({2, 2}), {{at::ones({2, 4}), at::ones({4, 3})}}}}), Error);
}

TEST(Matmul, RefusesAnOutputTypeThatIsReadOnly) {
  EXPECT_THROW(matmul_of(at::ones({2, 4}), at::ones({4, 3}), at::kHalf), Error);
}

}  // namespace
}  // namespace gloam::test
