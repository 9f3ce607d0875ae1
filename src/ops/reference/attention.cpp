#include "ops/reference/attention.h"

#include <limits>

#include "parallel/differentiable.h"

namespace gloam::ops {
namespace {

constexpr int64_t kBlockQueries = 32;

// Attention for one block, from float32 slices of the inputs.
using BlockAttention = std::function<Tensor(const Run& block, const Tensors& slices)>;

// The first `per_query` inputs have a row for each query, and the others one for each key.
Tensor by_blocks(const Tensors& inputs, size_t per_query, const Runs& runs, int64_t out_width,
                 const BlockAttention& attend) {
  const auto rows_for = [per_query](const Run& block, size_t input) {
    return input < per_query ? block.rows : Range{0, block.reach()}.shifted(block.first_key);
  };
  const auto slices_for = [rows_for](const Run& block, const Tensors& tensors) {
    Tensors slices;
    for (size_t input = 0; input < tensors.size(); ++input) {
      slices.push_back(rows_of(tensors[input].detach(), rows_for(block, input)).to(at::kFloat));
    }
    return slices;
  };
  const Backward backward = [=, blocks = blocks_of(runs, kBlockQueries)](const Tensors& saved, const Tensor& gradient) {
    Tensors sums;
    for (const Tensor& input : saved) sums.push_back(at::zeros(input.sizes(), float32_like(input)));
    const at::AutoGradMode recording(true);
    for (const Run& block : blocks) {
      const Tensors slices = slices_for(block, saved);
      for (const Tensor& slice : slices) slice.requires_grad_();
      const Tensors parts = gradients_of(attend(block, slices), rows_of(gradient, block.rows).to(at::kFloat), slices);
      for (size_t input = 0; input < parts.size(); ++input) {
        rows_of(sums[input], rows_for(block, input)).add_(parts[input]);
      }
    }
    return sums;
  };
  return differentiable(inputs, [&](const Wanted&) {
    const Tensor out = at::empty(resized(inputs[0].sizes(), 2, out_width), inputs[0].options());
    for (const Run& block : blocks_of(runs, kBlockQueries)) {
      rows_of(out, block.rows).copy_(attend(block, slices_for(block, inputs)));
    }
    return Recorded{out, inputs, backward};
  });
}

// scores: [queries, heads, keys]. attended: [queries, keys]. A query that attends to nothing gets zeros.
Tensor masked_softmax(const Tensor& scores, const Tensor& attended, const Tensor& peaks) {
  const Tensor hidden = attended.logical_not().unsqueeze(1);
  const Tensor logits = scores.masked_fill(hidden, std::numeric_limits<float>::lowest());
  if (peaks.defined() && !logits.requires_grad()) raise_peaks(peaks, logits.amax(-1));  // in the forward pass
  return logits.softmax(-1).masked_fill(hidden, 0);
}

}  // namespace

Tensor attended_keys(const Run& block, const Tensor& selection, at::Device device) {
  const at::TensorOptions flags = at::device(device).dtype(at::kBool);
  if (!selection.defined()) return at::ones({block.rows.size(), block.reach()}, flags).tril(block.position);
  // Unused slots, which hold -1, mark a spare first column.
  const Tensor columns = rows_of(selection, block.rows).to(at::kLong) + 1;
  return at::zeros({block.rows.size(), block.reach() + 1}, flags)
      .scatter_(1, columns, true)
      .narrow(1, 1, block.reach());
}

Tensor flash_attention_reference(const Tensor& queries, const Tensor& keys, const Tensor& values,
                                 const Visibility& visibility, double scale, const Tensor& peaks) {
  const BlockAttention attend = [selection = visibility.selection, scale, peaks](const Run& block,
                                                                                 const Tensors& slices) {
    const int64_t key_heads = slices[1].size(1);
    const Tensor scores =
        at::einsum("qgid,kgd->qgik", {slices[0].unflatten(1, {key_heads, -1}), slices[1]}).flatten(1, 2);
    const Tensor weights = masked_softmax(scores * scale, attended_keys(block, selection, scores.device()), peaks);
    return at::einsum("qgik,kgd->qgid", {weights.unflatten(1, {key_heads, -1}), slices[2]}).flatten(1, 2);
  };
  return by_blocks({queries, keys, values}, 1, visibility.runs, values.size(2), attend);
}

Tensor sparse_attention_reference(const Tensor& queries, const Tensor& rope_queries, const Tensor& keys,
                                  const Visibility& visibility, double scale, const Tensor& peaks) {
  const BlockAttention attend = [selection = visibility.selection, scale, peaks](const Run& block,
                                                                                 const Tensors& slices) {
    Tensor latents = slices[2];  // [keys, width] for all queries, or [queries, slots, width] once gathered
    Tensor attended;
    if (selection.defined()) {
      const Tensor positions = rows_of(selection, block.rows);
      latents = latents.index_select(0, positions.clamp_min(0).flatten()).unflatten(0, positions.sizes());
      attended = positions >= 0;
      latents = latents.masked_fill(positions.unsqueeze(2) < 0, 0);  // a weight of 0 would not hide a NaN
    } else {
      attended = attended_keys(block, selection, latents.device());
    }
    const Tensor scores = at::cat({slices[0], slices[1]}, 2).matmul(latents.mT());
    return masked_softmax(scores * scale, attended, peaks).matmul(latents.narrow(-1, 0, slices[0].size(2)));
  };
  return by_blocks({queries, rope_queries, keys}, 2, visibility.runs, queries.size(2), attend);
}

}  // namespace gloam::ops
