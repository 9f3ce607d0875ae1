#include "ops/views.h"

#include "base/error.h"

namespace gloam::ops {
namespace {

kernels::Element element_of(const Tensor& tensor) {
  switch (tensor.scalar_type()) {
    case at::kFloat: return kernels::Element::kFloat32;
    case at::kBFloat16: return kernels::Element::kBFloat16;
    case at::kHalf: return kernels::Element::kFloat16;
    case at::kFloat8_e4m3fn: return kernels::Element::kFloat8;
    default: fail("the CPU kernels do not take tensors of type ", tensor.scalar_type());
  }
}

bool has_contiguous_rows(const Tensor& tensor) {
  return tensor.stride(-1) == 1 || tensor.size(-1) == 1 || tensor.numel() == 0;
}

kernels::Matrix view_of(const Tensor& values, kernels::Element element) {
  require(values.dim() == 2, "a kernel wants a matrix, and was given shape ", values.sizes());
  kernels::Matrix view{.data = values.data_ptr(),
                       .element = element,
                       .rows = values.size(0),
                       .columns = values.size(1),
                       .row_stride = values.stride(0)};
  if (!has_contiguous_rows(values)) {
    require(has_contiguous_rows(values.t()), "a kernel wants contiguous rows or columns, and was given strides ",
            values.strides());
    view.row_stride = 1;
    view.column_stride = values.stride(1);
  }
  return view;
}

// FP8 scales have no scales of their own.
kernels::Matrix scales_view(const Tensor& scales) {
  static constexpr float kOne = 1;
  kernels::Matrix view =
      view_of(scales, scales.scalar_type() == at::kByte ? kernels::Element::kExponent : element_of(scales));
  view.scales = &kOne;
  view.row_blocks.block = view.column_blocks.block = INT32_MAX;
  return view;
}

}  // namespace

Tensor with_contiguous_rows(const Tensor& tensor) { return has_contiguous_rows(tensor) ? tensor : tensor.contiguous(); }

kernels::Nibbles nibbles_view(const Stored& matrix) {
  constexpr kernels::Element kWord = kernels::Element::kFloat32;  // for its size
  return {.format = matrix.encoding.nibbles,
          .words = view_of(matrix.values, kWord),
          .scales = scales_view(matrix.scales),
          .zeros = matrix.zeros.defined() ? view_of(matrix.zeros, kWord) : kernels::Matrix(),
          .groups = matrix.groups.defined() ? matrix.groups.const_data_ptr<int32_t>() : nullptr,
          .outer = float_data(matrix.outer),
          .group_size = matrix.encoding.block[1],
          .first_output = matrix.origin[0],
          .first_input = matrix.origin[1]};
}

kernels::Matrix matrix_view(const Stored& matrix, std::list<kernels::Nibbles>& described) {
  if (!matrix.has_nibbles()) return matrix_view(matrix);
  const kernels::Nibbles& nibbles = described.emplace_back(nibbles_view(matrix));
  const auto [rows, columns] = matrix.extent;
  return matrix.turned ? nibbles.matrix(columns, rows).transposed() : nibbles.matrix(rows, columns);
}

kernels::Matrix matrix_view(const Stored& matrix) {
  kernels::Matrix view = view_of(matrix.values, element_of(matrix.values));
  require(view.element != kernels::Element::kFloat8 || !matrix.is_plain(), "an FP8 matrix has no scales");
  if (!matrix.is_plain()) {
    view.scales = matrix.scales.const_data_ptr<float>();
    view.row_blocks = {matrix.encoding.block[0], matrix.origin[0], matrix.scales.stride(0)};
    view.column_blocks = {matrix.encoding.block[1], matrix.origin[1], matrix.scales.stride(1)};
  }
  return view;
}

kernels::Heads heads_view(const Tensor& tensor) {
  require(tensor.dim() == 3 && has_contiguous_rows(tensor),
          "a kernel wants [tokens, heads, width] with contiguous rows, ", "and was given shape ", tensor.sizes(),
          " with strides ", tensor.strides());
  return {.data = tensor.data_ptr(),
          .element = element_of(tensor),
          .tokens = tensor.size(0),
          .heads = tensor.size(1),
          .width = tensor.size(2),
          .token_stride = tensor.stride(0),
          .head_stride = tensor.stride(1)};
}

}  // namespace gloam::ops
