#include "ops/gpu/operands.h"

#include "device/gpu.h"
#include "kernels/cuda/dequantize.h"
#include "ops/gpu/proof.h"
#include "ops/gpu/views.h"
#include "ops/views.h"

namespace gloam::ops {
namespace {

namespace cuda = kernels::cuda;

double dequantization_error() {
  const Stored whole = quantize(proof_noise({384, 520}, at::kFloat, 0).cpu(), {128, 128});
  const Stored moved = whole.to(compute_device());
  const Tensor right = whole.to_float32().to(at::kBFloat16);
  const auto differs = [&](Range columns) {
    return !to_bfloat16(moved.slice(1, columns)).cpu().equal(slice_of(right, 1, columns));
  };
  const Shape listed{0, 2};
  const Tensor members = at::empty({2, 128, 520}, moved.scales.options().dtype(at::kBFloat16));
  to_bfloat16(moved, 3, {listed, index_tensor(listed, compute_device(), at::kInt)}, members);
  const bool members_differ = !members.cpu().equal(right.unflatten(0, {3, 128}).slice(0, 0, 3, 2));
  return differs({0, 520}) || differs({3, 260}) || members_differ ? 1 : 0;
}

// Both kernels, on codes that are floats, and on a stack of integers whose words pack outputs.
double decoding_error() {
  const auto words = [](int64_t rows, int64_t columns, uint64_t seed) {
    return proof_noise({rows, columns}, at::kFloat, seed).cpu().mul(1e9).to(at::kLong).to(at::kInt);
  };
  const Tensor scales = proof_noise({48, 4}, at::kFloat, 0).cpu();
  Stored floats = Stored::nibbles(words(48, 8, 1), scales.to(at::kFloat8_e4m3fn), 16, {.floats = true});
  floats.outer = at::full({1, 1}, 0.3, at::kFloat);
  Stored stack =
      Stored::nibbles(words(6, 64, 2), scales.to(at::kHalf), 16, {.packs_outputs = true, .order = 0x73625140});
  stack.zeros = words(6, 4, 3);
  const auto differs = [](const Tensor& found, const Stored& right) {
    return !found.cpu().equal(right.to_float32().to(at::kBFloat16));
  };
  const Shape listed{2};
  const Tensor member = at::empty({1, 16, 64}, at::device(compute_device()).dtype(at::kBFloat16));
  to_bfloat16(stack.to(compute_device()), 3, {listed, index_tensor(listed, compute_device(), at::kInt)}, member);
  return differs(to_bfloat16(floats.to(compute_device())), floats) || differs(member[0], stack.member(2, 3)) ? 1 : 0;
}

bool has_kernel_for(const Stored& matrix) {
  return matrix.has_nibbles() ? prove_once("4-bit dequantisation", decoding_error, 0)
                              : prove_once("FP8 dequantisation", dequantization_error, 0);
}

cuda::DecodeNibbles decoding(const Stored& matrix, const Tensor& out) {
  return {.matrix = nibbles_view(matrix),
          .rows = static_cast<int32_t>(matrix.shape()[0]),
          .columns = static_cast<int32_t>(matrix.shape()[1]),
          .out = device_rows<cuda::BFloat16>(out)};
}

cuda::Dequantize dequantization(const Stored& matrix, const Tensor& out) {
  const kernels::Matrix view = matrix_view(matrix);
  return {.codes = {static_cast<const uint8_t*>(view.data), view.row_stride},
          .rows = static_cast<int32_t>(view.rows),
          .columns = static_cast<int32_t>(view.columns),
          .scales = view.scales,
          .row_blocks = view.row_blocks,
          .column_blocks = view.column_blocks,
          .out = device_rows<cuda::BFloat16>(out)};
}

}  // namespace

Tensor to_bfloat16(const Stored& matrix) {
  if (matrix.is_plain()) return matrix.values.to(at::kBFloat16);
  if (!has_kernel_for(matrix)) return matrix.to_float32().to(at::kBFloat16);
  const Tensor out = at::empty(matrix.shape(), matrix.values.options().dtype(at::kBFloat16));
  matrix.has_nibbles() ? gpu()->launch(decoding(matrix, out)) : gpu()->launch(dequantization(matrix, out));
  return out;
}

void to_bfloat16(const Stored& stack, int64_t count, const Members& members, const Tensor& out) {
  if (stack.is_plain()) {
    const Tensor all = stack.values.unflatten(0, {count, -1});
    out.copy_(members.are_consecutive() ? all.narrow(0, members.listed.front(), out.size(0))
                                        : all.index_select(0, members.on_device));
    return;
  }
  if (!has_kernel_for(stack)) {
    for (int64_t index = 0; index < out.size(0); ++index) {
      out[index].copy_(stack.member(members.listed[index], count).to_float32());
    }
    return;
  }
  const Stored first = stack.member(0, count);
  const auto spacing = [&](Tensor Stored::* tensor) {
    return (first.*tensor).defined() ? (first.*tensor).size(0) * (stack.*tensor).stride(0) : 0;
  };
  const auto launch = [&](auto problem) {
    problem.matrices = static_cast<int32_t>(out.size(0));
    problem.chosen = device_data<const int32_t>(members.on_device);
    problem.scales_spacing = spacing(&Stored::scales);
    problem.out_spacing = out.stride(0);
    gpu()->launch(problem);
  };
  if (!stack.has_nibbles()) {
    cuda::Dequantize problem = dequantization(first, out[0]);
    problem.codes_spacing = spacing(&Stored::values);
    return launch(problem);
  }
  cuda::DecodeNibbles problem = decoding(first, out[0]);
  problem.words_spacing = spacing(&Stored::values);
  problem.zeros_spacing = spacing(&Stored::zeros);
  problem.groups_spacing = spacing(&Stored::groups);
  launch(problem);
}

Tensors FactorCache::recall(FactorCache* cache, const std::vector<Weight>& weights,
                            const std::function<Tensors()>& round) {
  if (cache == nullptr) return round();
  std::vector<const void*> key;
  key.reserve(weights.size());
  for (const Weight& weight : weights) key.push_back(weight.b.unsafeGetTensorImpl());
  Tensors& rounded = cache->rounded_[key];
  if (rounded.empty()) rounded = round();
  return rounded;
}

}  // namespace gloam::ops
