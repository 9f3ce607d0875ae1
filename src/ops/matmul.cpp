#include "ops/matmul.h"

#include "base/error.h"
#include "kernels/cpu/matmul.h"
#include "ops/matrix_unit.h"
#include "ops/views.h"

namespace gloam::ops {
namespace {

void check(const Matmul& matmul) {
  const Tensor& out = matmul.out;
  for (const Term& term : matmul.terms) {
    const at::IntArrayRef left = term.left.shape();
    const at::IntArrayRef right = term.right.shape();
    require(left.size() == 2 && right.size() == 2 && left[1] == right[0] && out.sizes().equals({left[0], right[1]}),
            "matmul: ", left, " times ", right, " does not give ", out.sizes());
  }
}

// A weight is widened some columns at a time, since a head would take gigabytes in float32.
void matmul_reference(const Matmul& matmul) {
  constexpr int64_t kMostWidenedAtOnce = int64_t{1} << 25U;
  const Tensor sum = at::zeros(matmul.out.sizes(), float32_like(matmul.out));
  if (matmul.accumulate) sum.copy_(matmul.out);
  for (const auto& [left, right] : matmul.terms) {
    const Tensor wide_left = left.to_float32();
    const int64_t parts = ceil_div(c10::multiply_integers(right.shape()), kMostWidenedAtOnce);
    for (int64_t index = 0; index < parts; ++index) {
      const Range columns = share(sum.size(1), parts, index);
      slice_of(sum, 1, columns).addmm_(wide_left, right.slice(1, columns).to_float32());
    }
  }
  matmul.out.copy_(matmul.scale == 1 ? sum : sum.mul_(matmul.scale));
}

kernels::Matmul view_of(const Matmul& matmul, bool may_round, std::list<kernels::Nibbles>& described) {
  kernels::Matmul view{matrix_view(matmul.out), {}, matmul.accumulate, static_cast<float>(matmul.scale)};
  require(view.out.column_stride == 1, "matmul: the output's rows are not contiguous");
  for (const auto& [left, right] : matmul.terms) {
    const bool is_narrow = left.values.scalar_type() == at::kBFloat16 || right.values.scalar_type() == at::kBFloat16;
    view.terms.push_back({matrix_view(left, described), matrix_view(right, described), is_narrow && may_round});
  }
  return view;
}

}  // namespace

void run_matmuls(const Backend& backend, const std::vector<Matmul>& matmuls) {
  std::ranges::for_each(matmuls, check);
  std::vector<kernels::Matmul> views;
  std::list<kernels::Nibbles> described;
  for (const Matmul& matmul : matmuls) {
    if (backend.uses_cpu_kernel(matmul.out)) {
      views.push_back(view_of(matmul, backend.type == at::kBFloat16, described));
    } else {
      matmul_reference(matmul);
    }
  }
  if (backend.type == at::kBFloat16 && !views.empty()) prepare_matrix_unit();
  kernels::run_matmuls(views);
}

}  // namespace gloam::ops
