#include "ops/gpu/multiply.h"

#include <ranges>

#include "device/gpu.h"
#include "kernels/cuda/dequantize.h"
#include "ops/gpu/proof.h"
#include "ops/views.h"

namespace gloam::ops {
namespace {

bool lies_by_columns(const Tensor& matrix) { return matrix.stride(1) != 1 && matrix.size(1) > 1; }

double dequantization_error() {
  const Stored whole = quantize(proof_noise({300, 520}, at::kFloat, 0).cpu(), {128, 128});
  Stored moved = whole;
  moved.values = whole.values.to(compute_device());
  moved.scales = whole.scales.to(compute_device());
  const auto differs = [&](Range columns) {
    return !to_bfloat16(moved.slice(1, columns)).cpu().equal(whole.slice(1, columns).to_float32().to(at::kBFloat16));
  };
  return differs({0, 520}) || differs({3, 260}) ? 1 : 0;
}

// Both have contiguous rows.
void dequantize(const Stored& matrix, const Tensor& out) {
  prove_once("FP8 dequantisation", dequantization_error, 0);
  const kernels::Matrix view = matrix_view(matrix);
  gpu()->launch(
      kernels::cuda::Dequantize{.codes = {static_cast<const uint8_t*>(view.data), view.row_stride},
                                .rows = static_cast<int32_t>(view.rows),
                                .columns = static_cast<int32_t>(view.columns),
                                .scales = view.scales,
                                .row_blocks = view.row_blocks,
                                .column_blocks = view.column_blocks,
                                .out = {static_cast<kernels::cuda::BFloat16*>(out.data_ptr()), out.stride(0)}});
}

// [matrices, rows, columns] in bfloat16, from matrices of one shape and kind.
Tensor gather_in_bfloat16(const std::vector<Stored>& matrices) {
  const Tensor& first = matrices.front().values;
  const bool turned = lies_by_columns(first);
  const Tensor all = at::empty({std::ssize(matrices), first.size(turned ? 1 : 0), first.size(turned ? 0 : 1)},
                               first.options().dtype(at::kBFloat16));
  for (int64_t index = 0; index < all.size(0); ++index) {
    const Stored matrix = turned ? matrices[index].transposed() : matrices[index];
    if (matrix.scales.defined()) {
      dequantize(matrix, all[index]);
    } else {
      all[index].copy_(matrix.values);
    }
  }
  return turned ? all.mT() : all;
}

// [matrices, rows, columns], if the matrices are equally spaced views of one tensor, as its heads are.
Tensor view_together(const std::vector<Stored>& matrices) {
  const Tensor& first = matrices.front().values;
  const int64_t spacing = matrices[1].values.storage_offset() - first.storage_offset();
  for (int64_t index = 0; index < std::ssize(matrices); ++index) {
    const Tensor& matrix = matrices[index].values;
    if (spacing < 0 || !matrix.is_alias_of(first) || matrix.sizes() != first.sizes() ||
        matrix.strides() != first.strides() || matrix.storage_offset() != first.storage_offset() + index * spacing) {
      return {};
    }
  }
  return first.as_strided({std::ssize(matrices), first.size(0), first.size(1)},
                          {spacing, first.stride(0), first.stride(1)});
}

Tensor operands_together(const std::vector<Stored>& matrices) {
  const Tensor view = matrices.front().scales.defined() ? Tensor() : view_together(matrices);
  return view.defined() ? view.to(at::kBFloat16) : gather_in_bfloat16(matrices);
}

// out = left x right + kept * out, for matrices or batches of them
void multiply_into(Tensor out, const Tensor& left, const Tensor& right, int kept) {
  if (out.scalar_type() == at::kBFloat16) {
    out.dim() == 2 ? out.addmm_(left, right, kept) : out.baddbmm_(left, right, kept);
  } else if (out.dim() == 2) {
    at::addmm_out(out, out, left, right, at::kFloat, kept);
  } else {
    at::baddbmm_out(out, out, left, right, at::kFloat, kept);
  }
}

// The terms go last to first. An adapter's comes last and is small, so it is what a bfloat16 result rounds twice.
void multiply_one(const Product& product) {
  if (product.out.numel() == 0) return;
  bool started = product.accumulate;
  for (const Term& term : product.terms | std::views::reverse) {
    if (term.left.values.numel() == 0) continue;
    multiply_into(product.out, to_bfloat16(term.left), to_bfloat16(term.right), std::exchange(started, true) ? 1 : 0);
  }
  if (!started) product.out.zero_();
}

bool are_alike(const Product& one, const Product& other) {
  const auto alike = [](const Stored& first, const Stored& second) {
    return first.values.numel() > 0 && first.values.sizes() == second.values.sizes() &&
           first.values.strides() == second.values.strides() && first.values.is_alias_of(second.values);
  };
  return one.accumulate == other.accumulate && !one.terms.empty() &&
         std::ranges::equal(one.terms, other.terms, [&](const Term& first, const Term& second) {
           return alike(first.left, second.left) && alike(first.right, second.right);
         });
}

// The heads of one weight go as a batch. Returns false for other products.
bool multiply_as_batch(const std::vector<Product>& products) {
  if (products.size() < 2 || !std::ranges::all_of(products, std::bind_front(are_alike, products.front()))) return false;
  const auto each = [&](const auto& part) {
    std::vector<Stored> matrices;
    matrices.reserve(products.size());
    for (const Product& product : products) matrices.emplace_back(part(product));
    return matrices;
  };
  const Tensor out = view_together(each([](const Product& product) { return product.out; }));
  if (!out.defined()) return false;
  bool started = products.front().accumulate;
  for (size_t term = products.front().terms.size(); term-- > 0;) {
    multiply_into(out, operands_together(each([term](const Product& product) { return product.terms[term].left; })),
                  operands_together(each([term](const Product& product) { return product.terms[term].right; })),
                  std::exchange(started, true) ? 1 : 0);
  }
  return true;
}

}  // namespace

Tensor to_bfloat16(const Stored& matrix) {
  return matrix.scales.defined() ? gather_in_bfloat16({matrix})[0] : matrix.values.to(at::kBFloat16);
}

void multiply_on_gpu(const std::vector<Product>& products) {
  const at::NoGradGuard no_gradient;
  if (!multiply_as_batch(products)) std::ranges::for_each(products, multiply_one);
}

}  // namespace gloam::ops
