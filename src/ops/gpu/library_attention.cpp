// LibTorch's flash attention, for the cards and widths that have no kernel of ours. It takes each run as a sequence,
// whose last query sees its last key.
#include <limits>

#include "base/text.h"
#include "ops/backend.h"
#include "ops/gpu/attention.h"
#include "ops/reference/attention.h"

namespace gloam::ops {
namespace {

constexpr int64_t kWidest = 256;
constexpr int64_t kWidthStep = 8;
constexpr int64_t kMostScores = int64_t{1} << 27;

// Flash attention keeps its peaks to itself, so they take a second pass over the scores.
void find_peaks(const Tensor& queries, const Tensor& keys, const Runs& runs, double scale, const Tensor& peaks) {
  const at::NoGradGuard no_gradient;
  const int64_t heads = queries.size(1);
  const int64_t reach = std::ranges::max(runs, {}, &Run::reach).reach();
  for (const Run& block : blocks_of(runs, std::max<int64_t>(1, kMostScores / (heads * reach)))) {
    const Tensor by_key_head = rows_of(queries, block.rows).transpose(0, 1).reshape({keys.size(1), -1, keys.size(2)});
    const Tensor scores =
        at::bmm(by_key_head, keys.narrow(0, block.first_key, block.reach()).permute({1, 2, 0}), at::kFloat)
            .view({heads, block.rows.size(), block.reach()});
    scores.masked_fill_(attended_keys(block, {}, scores.device()).logical_not(), std::numeric_limits<float>::lowest());
    raise_peaks(peaks, scores.amax(2).t() * scale);
  }
}

// The keys of each run, end to end. They already lie so if every run is a whole sample.
Tensor keys_by_run(const Tensor& keys, const Runs& runs) {
  Tensors parts;
  bool in_place = true;
  int64_t rows = 0;
  for (const Run& run : runs) {
    in_place = in_place && run.first_key == rows;
    rows += run.reach();
  }
  if (in_place) return keys.narrow(0, 0, rows);
  parts.reserve(runs.size());
  for (const Run& run : runs) parts.push_back(keys.narrow(0, run.first_key, run.reach()));
  return at::cat(parts);
}

}  // namespace

double flash_backward_bytes(int64_t length, int64_t width) {
  return static_cast<double>(kTypicalMultiprocessors * length * width) * sizeof(float);
}

Tensor library_attention_on_gpu(const Tensor& queries, const Tensor& keys, const Tensor& values,
                                const Visibility& visibility, double scale, const Tensor& peaks) {
  const int64_t width = round_up(std::max(keys.size(2), values.size(2)), kWidthStep);
  if (width > kWidest || visibility.selection.defined()) {
    warn_of_reference(concat("expanded attention over ", width, " channels",
                             visibility.selection.defined() ? " with a selection" : ""));
    return {};
  }
  const Runs& runs = visibility.runs;
  if (peaks.defined()) find_peaks(queries, keys, runs, scale, peaks);

  std::vector<int64_t> query_starts{0};
  std::vector<int64_t> key_starts{0};
  int64_t most_queries = 0;
  int64_t most_keys = 0;
  for (const Run& run : runs) {
    query_starts.push_back(run.rows.end);
    key_starts.push_back(key_starts.back() + run.reach());
    most_queries = std::max(most_queries, run.rows.size());
    most_keys = std::max(most_keys, run.reach());
  }
  const auto on_device = [&](const std::vector<int64_t>& starts) {
    return index_tensor(starts, queries.device(), at::kInt);
  };
  const auto padded = [&](const Tensor& x) {
    return x.size(2) == width ? x.contiguous() : at::constant_pad_nd(x, {0, width - x.size(2)});
  };
  const Tensor out = std::get<0>(
      at::_flash_attention_forward(padded(queries), padded(keys_by_run(keys, runs)), padded(keys_by_run(values, runs)),
                                   on_device(query_starts), on_device(key_starts), most_queries, most_keys,
                                   /*dropout_p=*/0, /*is_causal=*/true, /*return_debug_mask=*/false, scale));
  return out.narrow(2, 0, values.size(2));
}

}  // namespace gloam::ops
