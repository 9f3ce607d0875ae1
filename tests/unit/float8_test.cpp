#include "ops/precision/float8.h"

#include "checks.h"
#include "inputs.h"
#include "tensor/box.h"

namespace gloam::test {
namespace {

constexpr std::array<int64_t, 2> kBlock{16, 24};

Tensor all_codes() { return at::arange(256).to(at::kByte).view(at::kFloat8_e4m3fn).unsqueeze(0); }

TEST(Float8Kernel, WidensEveryCodeAsTheReferenceDoes) {
  std::vector<double> scales{1.0,    1 + 0x1p-8, 1 + 0x3p-8, 2 - 0x1p-9, 0,
                             3.1e-5, 7.7e30,     -0.3,       1e-36,      NAN};  // with ties
  for (int power = -104; power < 104; ++power) scales.push_back(std::ldexp(1 + at::rand({}).item<float>(), power));
  for (const double scale : scales) {
    const Stored codes = Stored::float8_blocks(all_codes(), at::full({1, 1}, scale, at::kFloat), {1, 256});
    for (const at::ScalarType type : {at::kFloat, at::kBFloat16, at::kHalf}) {
      EXPECT_TRUE(at::allclose(ops::converted(codes, type), codes.to_float32().to(type), 0, 0, /*equal_nan=*/true))
          << "scale " << scale << " in " << type;
    }
  }
}

TEST(Float8Kernel, WidensCutsInsideBlocks) {
  const Stored part = Box{{{5, 70}, {13, 99}}}.cut(quantize(at::randn({75, 101}), kBlock));
  EXPECT_TRUE(ops::converted(part, at::kFloat).equal(part.to_float32()));
  EXPECT_TRUE(ops::converted(part, at::kBFloat16).equal(part.to_float32().to(at::kBFloat16)));
}

TEST(Float8Kernel, RoundsTiesToEvenAndSaturates) {
  const Tensor exact = all_codes().narrow(1, 0, 127).to(at::kFloat);
  const Tensor ties = (exact.narrow(1, 0, 126) + exact.narrow(1, 1, 126)) / 2;
  const Tensor positive = at::cat({exact, ties, ties.nextafter(ties * 2), ties.nextafter(ties * 0), exact * 1000}, 1);
  const Tensor values = at::cat({positive, -positive}, 1);
  const Stored codes = ops::encoded(Stored::float8_blocks(values, at::ones({1, 1}), {1, values.size(1)}));
  EXPECT_TRUE(codes.values.view(at::kByte).equal(values.clamp(-448, 448).to(at::kFloat8_e4m3fn).view(at::kByte)));
}

TEST(Float8Kernel, QuantizesPartsAsTheReferenceDoesTheWhole) {
  const Tensor matrix = noise({75, 101});
  const Stored expected = quantize(matrix, kBlock);
  const std::vector<Box> parts{{{{0, 37}, {0, 101}}}, {{{37, 75}, {0, 50}}}, {{{37, 75}, {50, 101}}}};
  Tensor peaks = at::zeros_like(expected.scales);
  for (const Box& part : parts) {
    const Tensor own = at::zeros_like(peaks);
    ops::find_block_peaks(part.cut(Stored::float8_blocks(matrix, own, kBlock)));
    peaks = peaks.maximum(own);
  }
  const Stored whole = Stored::float8_blocks(matrix, scales_for(peaks), kBlock);
  EXPECT_TRUE(whole.scales.equal(expected.scales));
  for (const Box& part : parts) {
    EXPECT_TRUE(ops::encoded(part.cut(whole)).values.view(at::kByte).equal(part.cut(expected).values.view(at::kByte)));
  }
}

}  // namespace
}  // namespace gloam::test
