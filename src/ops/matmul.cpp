#include "ops/matmul.h"

#include "base/error.h"
#include "kernels/cpu/matmul.h"
#include "ops/backend.h"
#include "ops/views.h"

namespace gloam::ops {
namespace {

void check(const Product& product) {
  const Tensor& out = product.out;
  for (const Term& term : product.terms) {
    const at::IntArrayRef left = term.left.values.sizes();
    const at::IntArrayRef right = term.right.values.sizes();
    require(left.size() == 2 && right.size() == 2 && left[1] == right[0] && out.sizes().equals({left[0], right[1]}),
            "multiply: ", left, " times ", right, " does not give ", out.sizes());
  }
}

// A weight is widened some columns at a time, since a head would take gigabytes in float32.
void multiply_twin(const Product& product) {
  constexpr int64_t kMostWidenedAtOnce = int64_t{1} << 25U;
  const Tensor sum = at::zeros(product.out.sizes(), float32_like(product.out));
  if (product.accumulate) sum.copy_(product.out);
  for (const auto& [left, right] : product.terms) {
    const Tensor wide_left = left.to_float32();
    const int64_t parts = ceil_div(right.values.numel(), kMostWidenedAtOnce);
    for (int64_t index = 0; index < parts; ++index) {
      const Range columns = share(sum.size(1), parts, index);
      slice_of(sum, 1, columns).addmm_(wide_left, right.slice(1, columns).to_float32());
    }
  }
  product.out.copy_(sum);
}

kernels::Product view_of(const Product& product) {
  kernels::Product view{matrix_view(product.out), {}, product.accumulate};
  require(view.out.column_stride == 1, "multiply: the output's rows are not contiguous");
  for (const auto& [left, right] : product.terms) {
    const bool is_narrow = left.values.scalar_type() == at::kBFloat16 || right.values.scalar_type() == at::kBFloat16;
    view.terms.push_back({matrix_view(left), matrix_view(right), is_narrow && is_bfloat16_run()});
  }
  return view;
}

}  // namespace

void multiply(const std::vector<Product>& products) {
  std::ranges::for_each(products, check);
  std::vector<kernels::Product> views;
  for (const Product& product : products) {
    if (uses_cpu_kernel(product.out)) {
      views.push_back(view_of(product));
    } else {
      multiply_twin(product);
    }
  }
  kernels::multiply(views);
}

}  // namespace gloam::ops
