#include "ops/matrix_unit.h"

#ifdef __x86_64__
#include <ATen/native/CPUBlas.h>
#endif

#include "base/log.h"
#include "kernels/cpu/matmul.h"
#include "ops/views.h"

namespace gloam::ops {
namespace {

// Small whole numbers, whose products and sums are exact in any order.
Tensor integers(int64_t rows, int64_t columns) {
  return at::arange(rows * columns).square().remainder(23).sub(11).view({rows, columns}).to(at::kBFloat16);
}

// The shapes have whole tiles and ragged ones on every side, and the second term adds to the first.
bool matmuls_are_right() {
  return std::ranges::all_of(std::array{std::array{75, 1100, 150}, std::array{33, 64, 7}}, [](const auto& shape) {
    const auto [rows, depth, columns] = shape;
    const Tensor left = integers(rows, depth);
    const Tensor turned = integers(depth, rows).t();
    const Tensor right = integers(depth, columns);
    const Tensor out = at::empty({rows, columns});
    const kernels::Matmul matmul{
        matrix_view(out),
        {{matrix_view(left), matrix_view(right), true}, {matrix_view(turned), matrix_view(right), true}}};
    kernels::run_matmuls({&matmul, 1});
    return out.equal((left.to(at::kFloat) + turned).mm(right.to(at::kFloat)));
  });
}

#ifdef __x86_64__
void multiply_by_brgemm(const kernels::MatrixUnitCall& call) {
  at::native::cpublas::brgemm(call.extent.rows, call.extent.columns, call.extent.depth, call.left_stride,
                              call.right_stride, call.out_stride, /*add_C=*/true,
                              static_cast<const at::BFloat16*>(call.left), static_cast<const at::BFloat16*>(call.right),
                              call.out, /*is_vnni=*/true);
}
#endif

}  // namespace

void use_if_right(const kernels::MatrixUnit& unit) {
  kernels::matrix_unit() = unit;
  std::string fault = "it gives wrong sums";
  try {
    if (matmuls_are_right()) return;
  } catch (const std::exception& error) {
    fault = split(error.what(), '\n').front();
  }
  kernels::matrix_unit() = {};
  log::warning("AMX has failed its check (", fault, "), so bfloat16 matmuls run on the slower AVX-512.");
}

void prepare_matrix_unit() {
#ifdef __x86_64__
  static std::once_flag prepared;
  std::call_once(prepared, [] {
    if (std::string_view(kernels::simd().name) != kernels::kMatrixUnitSet) return;
    if (!at::native::cpublas::could_pack(at::kBFloat16)) {
      log::warning("LibTorch cannot use AMX here, so its brgemm runs on the slower AVX-512.");
    }
    use_if_right({multiply_by_brgemm, [] { at::native::cpublas::brgemm_release(); }});
  });
#endif
}

}  // namespace gloam::ops
