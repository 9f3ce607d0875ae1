// The matmuls that only CUDA has: those whose result is wider than their factors, and the grouped one.
#include <ATen/ops/addmm.h>
#include <ATen/ops/baddbmm.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/matmul.h>
#include <torch/library.h>

#include "mock_gpu/costs.h"
#include "mock_gpu/operators.h"
#include "mock_gpu/runtime.h"

namespace gloam::mock {
namespace {

using at::Scalar;
using at::ScalarType;
using at::Tensor;

std::vector<int64_t> shape_of_product(const Tensor& left, const Tensor& right) {
  std::vector<int64_t> shape = left.sizes().vec();
  shape.back() = right.size(-1);
  return shape;
}

template <int64_t kDimensions>
struct Wide {
  static Tensor& add_into(const Tensor& term, const Tensor& left, const Tensor& right, ScalarType type,
                          const Scalar& beta, const Scalar& alpha, Tensor& out) {
    TORCH_CHECK(left.dim() == kDimensions && right.dim() == kDimensions && left.size(-1) == right.size(-2),
                "shapes cannot be multiplied: ", left.sizes(), " and ", right.sizes());
    TORCH_CHECK(left.scalar_type() == right.scalar_type(), "input dtypes must be the same");
    TORCH_CHECK(type == left.scalar_type() || (type == at::kFloat && c10::isReducedFloatingType(left.scalar_type())),
                "out_dtype must be the same as input dtype or fp32 for fp16/bf16 inputs");
    TORCH_CHECK(term.scalar_type() == type || term.scalar_type() == left.scalar_type(),
                "self dtype must be the same as either out_dtype or mat1 dtype");
    TORCH_CHECK(out.scalar_type() == type, "out_dtype must be the same as the dtype of the out tensor");
    for (const Tensor& tensor : {term, left, right, out}) check_is_opened(tensor.device());
    if (!out.sizes().equals(shape_of_product(left, right))) out.resize_(shape_of_product(left, right));
    if (is_tracing()) {
      trace("library", kDimensions == 2 ? "aten::addmm to float32" : "aten::baddbmm to float32",
            {2 * static_cast<double>(left.numel() * right.size(-1)),
             bytes_of(left) + bytes_of(right) + bytes_of(out) + (beta.equal(0) ? 0 : bytes_of(term))});
      return out;
    }
    return out.copy_(kDimensions == 2 ? at::addmm(term.to(type), left.to(type), right.to(type), beta, alpha)
                                      : at::baddbmm(term.to(type), left.to(type), right.to(type), beta, alpha));
  }

  static Tensor add(const Tensor& term, const Tensor& left, const Tensor& right, ScalarType type, const Scalar& beta,
                    const Scalar& alpha) {
    Tensor out = at::empty(shape_of_product(left, right), left.options().dtype(type));
    return add_into(term, left, right, type, beta, alpha, out);
  }

  static Tensor& multiply_into(const Tensor& left, const Tensor& right, ScalarType type, Tensor& out) {
    return add_into(at::empty({}, out.options()), left, right, type, 0, 1, out);
  }

  static Tensor multiply(const Tensor& left, const Tensor& right, ScalarType type) {
    return add(at::empty({}, left.options().dtype(type)), left, right, type, 0, 1);
  }
};

// Returns whether it lies by rows.
bool check_grouped_operand(const Tensor& matrix) {
  constexpr int64_t kAlignment = 16;
  check_is_opened(matrix.device());
  TORCH_CHECK(matrix.scalar_type() == at::kBFloat16, "only bfloat16 groups are multiplied in one launch");
  const auto is_laid = [&](int64_t along, int64_t across) {
    return matrix.stride(along) == 1 && matrix.stride(across) >= std::max<int64_t>(matrix.size(along), 1);
  };
  const bool by_rows = !is_laid(-2, -1);
  TORCH_CHECK(!by_rows || is_laid(-1, -2), "a grouped matmul cannot take the strides ", matrix.strides());
  const int64_t steps = matrix.stride(by_rows ? -2 : -1) | (matrix.dim() == 3 ? matrix.stride(0) : 0);
  TORCH_CHECK(reinterpret_cast<uintptr_t>(matrix.const_data_ptr()) % kAlignment == 0 &&
                  steps * matrix.element_size() % kAlignment == 0,
              "a grouped matmul wants its addresses and strides in multiples of 16 bytes");
  return by_rows;
}

// The groups cut the rows of `left` if `right` has a matrix for each, and otherwise the depth of both.
Tensor grouped_mm(const Tensor& left, const Tensor& right, const std::optional<Tensor>& offsets,
                  const std::optional<Tensor>& bias, std::optional<ScalarType> type) {
  TORCH_CHECK(left.dim() == 2 && left.size(1) == right.size(-2) && offsets && !bias,
              "the mock has no such grouped matmul");
  TORCH_CHECK(type.value_or(at::kBFloat16) == at::kBFloat16, "a grouped matmul's result has its factors' type");
  TORCH_CHECK(
      offsets->dim() == 1 && offsets->scalar_type() == at::kInt && offsets->is_contiguous() && offsets->numel() < 1024,
      "the offsets are int32, and fewer than 1024");
  check_is_opened(offsets->device());
  const bool left_by_rows = check_grouped_operand(left);
  const bool right_by_rows = check_grouped_operand(right);
  const bool cuts_rows = right.dim() == 3;
  const int64_t groups = offsets->numel();
  TORCH_CHECK(!cuts_rows || right.size(0) == groups, "matrix batch sizes have to match");
  if (opened_card().capability != 90) note_wait("aten::_grouped_mm");

  const Tensor out = cuts_rows ? at::empty({left.size(0), right.size(2)}, left.options())
                               : at::empty({groups, left.size(0), right.size(1)}, left.options());
  Cost cost{.bytes = bytes_of(left) + bytes_of(out)};
  int64_t begin = 0;
  for (int64_t group = 0; group < groups; ++group) {
    const int64_t size = offsets->const_data_ptr<int32_t>()[group] - begin;
    TORCH_CHECK(size > 0 || (size == 0 && cuts_rows), "group ", group, " of a grouped matmul has a size of ", size);
    const bool steps_along_memory = cuts_rows ? !left_by_rows : left_by_rows || !right_by_rows;
    TORCH_CHECK(!steps_along_memory || begin % 8 == 0, "group ", group, " does not start at a multiple of 16 bytes");
    const Tensor own_left = left.narrow(cuts_rows ? 0 : 1, begin, size);
    const Tensor own_right = cuts_rows ? right[group] : right.narrow(0, begin, size);
    cost.flops += 2 * static_cast<double>(own_left.numel() * own_right.size(1));
    cost.bytes += size > 0 ? bytes_of(own_right) : 0;
    if (!is_tracing()) {
      (cuts_rows ? out.narrow(0, begin, size) : out[group])
          .copy_(at::matmul(own_left.to(at::kFloat), own_right.to(at::kFloat)));
    }
    begin += size;
  }
  trace("library", "aten::_grouped_mm", cost);
  return out;
}

template <typename Matmul>
void register_wide(torch::Library& library, const std::string& plain, const std::string& adding) {
  library.impl((plain + ".dtype").c_str(), TORCH_FN(Matmul::multiply));
  library.impl((plain + ".dtype_out").c_str(), TORCH_FN(Matmul::multiply_into));
  library.impl((adding + ".dtype").c_str(), TORCH_FN(Matmul::add));
  library.impl((adding + ".dtype_out").c_str(), TORCH_FN(Matmul::add_into));
}

}  // namespace

void register_matmuls(torch::Library& library) {
  register_wide<Wide<2>>(library, "mm", "addmm");
  register_wide<Wide<3>>(library, "bmm", "baddbmm");
  library.impl("_grouped_mm", TORCH_FN(grouped_mm));
}

}  // namespace gloam::mock
