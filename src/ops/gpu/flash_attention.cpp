// Poses the problems of kernels/cuda/flash_attention/problems.h.
#include <map>

#include "base/text.h"
#include "device/gpu.h"
#include "kernels/cuda/flash_attention/problems.h"
#include "ops/gpu/attention.h"
#include "ops/gpu/proof.h"
#include "ops/gpu/views.h"
#include "ops/timed_scope.h"
#include "parallel/differentiable.h"

namespace gloam::ops {
namespace {

namespace flash = kernels::cuda::flash;
using kernels::cuda::BFloat16;

enum Saved : uint8_t { kQueries, kKeys, kValues, kQueryBlocks, kOut, kStatistics };

// [runs, 4], int32: a flash::Queries in each row
Tensor table_of(const Runs& runs, at::Device device) {
  Shape fields;
  for (const Run& run : runs) {
    fields.insert(fields.end(), {run.rows.begin, run.rows.size(), run.position, run.first_key});
  }
  return index_tensor(fields, device, at::kInt).view({-1, sizeof(flash::Queries) / sizeof(int32_t)});
}

Tensor query_blocks(const Runs& runs, at::Device device) {
  Runs blocks = blocks_of(runs, flash::kBlockQueries);
  std::ranges::stable_sort(blocks, std::greater(), &Run::reach);
  return table_of(blocks, device);
}

// The keys that some query sees, in blocks that each know the runs of their sample.
struct KeyBlocks {
  Tensor runs;    // by sample
  Tensor blocks;  // [blocks, 5], int32: a flash::Keys in each row
  int64_t keys = 0;

  KeyBlocks(Runs sorted, at::Device device) {
    std::ranges::stable_sort(sorted, {}, &Run::first_key);
    std::multimap<int64_t, Shape, std::greater<>> by_cost;
    for (auto first = sorted.begin(); first != sorted.end();) {
      const auto sample = std::ranges::equal_range(sorted, first->first_key, {}, &Run::first_key);
      const int64_t reach = std::ranges::max(sample, {}, &Run::reach).reach();
      for (const Range positions : pieces({0, reach}, flash::kBlockKeys)) {
        by_cost.emplace(reach - positions.begin, Shape{first->first_key + positions.begin, positions.size(),
                                                       positions.begin, first - sorted.begin(), std::ssize(sample)});
      }
      keys += reach;
      first = sample.end();
    }
    Shape fields;
    for (const auto& [cost, block] : by_cost) fields.insert(fields.end(), block.begin(), block.end());
    runs = table_of(sorted, device);
    blocks = index_tensor(fields, device, at::kInt).view({-1, sizeof(flash::Keys) / sizeof(int32_t)});
  }
};

template <typename Part>
flash::Parts<Part> parts_view(const Tensor& table) {
  return {device_data<const Part>(table), static_cast<int32_t>(table.size(0))};
}

flash::Inputs inputs_view(const Tensors& saved, double scale) {
  return {.key_width = static_cast<int32_t>(saved[kKeys].size(2)),
          .value_width = static_cast<int32_t>(saved[kValues].size(2)),
          .heads = static_cast<int32_t>(saved[kQueries].size(1)),
          .key_heads = static_cast<int32_t>(saved[kKeys].size(1)),
          .scale = static_cast<float>(scale),
          .queries = device_heads<const BFloat16>(saved[kQueries]),
          .keys = device_heads<const BFloat16>(saved[kKeys]),
          .values = device_heads<const BFloat16>(saved[kValues])};
}

Tensors backward(const Tensors& saved, const Tensor& gradient, const Runs& runs, double scale) {
  const Tensor& queries = saved[kQueries];
  const flash::Inputs inputs = inputs_view(saved, scale);
  const Tensor incoming = aligned_rows(gradient);
  const Tensor summaries =
      at::empty(resized(queries.sizes(), 2, sizeof(flash::Summary) / sizeof(float)), float32_like(queries));
  const KeyBlocks seen(runs, queries.device());
  const Tensors to{at::empty(queries.sizes(), queries.options()), at::empty(saved[kKeys].sizes(), queries.options()),
                   at::empty(saved[kValues].sizes(), queries.options())};
  if (seen.keys < saved[kKeys].size(0)) at::_foreach_zero_({to[kKeys], to[kValues]});
  gpu()->launch(flash::QueryGradients{.inputs = inputs,
                                      .parts = parts_view<flash::Queries>(saved[kQueryBlocks]),
                                      .out = device_heads<const BFloat16>(saved[kOut]),
                                      .out_gradient = device_heads<const BFloat16>(incoming),
                                      .statistics = device_heads<const float>(saved[kStatistics]),
                                      .gradients = device_heads<BFloat16>(to[kQueries]),
                                      .summaries = device_data<flash::Summary>(summaries)});
  gpu()->launch(flash::KeyGradients{.inputs = inputs,
                                    .parts = parts_view<flash::Keys>(seen.blocks),
                                    .runs = device_data<const flash::Queries>(seen.runs),
                                    .out_gradient = device_heads<const BFloat16>(incoming),
                                    .summaries = device_data<const flash::Summary>(summaries),
                                    .key_gradients = device_heads<BFloat16>(to[kKeys]),
                                    .value_gradients = device_heads<BFloat16>(to[kValues])});
  return to;
}

Tensor attend(const Tensors& inputs, const Runs& runs, double scale, const Tensor& peaks, Memo* memo) {
  return differentiable(inputs, [&](const Wanted&) {
    const Tensor& queries = inputs[kQueries];
    Tensors saved{aligned_rows(queries), aligned_rows(inputs[kKeys]), aligned_rows(inputs[kValues]),
                  query_blocks(runs, queries.device())};
    const Tensors results = Memo::recall(memo, [&] {
      const TimedScope timed("attention");
      const Tensor out = at::empty(resized(queries.sizes(), 2, inputs[kValues].size(2)), queries.options());
      const Tensor statistics = at::empty(resized(queries.sizes(), 2, 2), float32_like(queries));
      gpu()->launch(flash::Attention{inputs_view(saved, scale), parts_view<flash::Queries>(saved[kQueryBlocks]),
                                     device_heads<BFloat16>(out), device_heads<float>(statistics)});
      return Tensors{out, statistics};
    });
    saved.insert(saved.end(), results.begin(), results.end());
    raise_peaks(peaks, saved[kStatistics].select(2, 1));
    return Recorded{saved[kOut], saved, [runs, scale](const Tensors& kept, const Tensor& gradient) {
                      return backward(kept, gradient, runs, scale);
                    }};
  });
}

// A sample that continues for more than a block and a short one, with two heads that share their keys.
double proof_error(int64_t key_width, int64_t value_width) {
  const Runs runs{{{0, 140}, 200, 0}, {{140, 149}, 0, 340}};
  return error_against_reference(
      [&](const Backend& backend, const Tensors& in) {
        return flash_attention(backend, in[0], in[1], in[2], {runs}, 1 / std::sqrt(key_width));
      },
      {proof_noise({149, 2, key_width}, at::kBFloat16, 1), proof_noise({349, 1, key_width}, at::kBFloat16, 2),
       proof_noise({349, 1, value_width}, at::kBFloat16, 3)});
}

}  // namespace

bool has_flash_kernels(int64_t key_width, int64_t value_width) { return flash::has_kernels(key_width, value_width); }

Tensor flash_attention_on_gpu(const Tensor& queries, const Tensor& keys, const Tensor& values,
                              const Visibility& visibility, double scale, const Tensor& peaks, Memo* memo) {
  const Tensors inputs{queries, keys, values};
  const flash::Inputs sizes = inputs_view(inputs, scale);
  const auto fits = [&] { return gpu()->solves(flash::Attention{sizes}); };  // until a failed proof says otherwise
  const bool takes_ours =
      !visibility.selection.defined() && scale > 0 && fits() &&
      prove_once(concat("flash attention over ", sizes.key_width, " and ", sizes.value_width, " channels"),
                 [&] { return proof_error(sizes.key_width, sizes.value_width); }) &&
      fits();
  return takes_ours ? attend(inputs, visibility.runs, scale, peaks, memo)
                    : library_attention_on_gpu(queries, keys, values, visibility, scale, peaks);
}

}  // namespace gloam::ops
