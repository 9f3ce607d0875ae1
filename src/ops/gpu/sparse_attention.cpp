// Poses the problems of kernels/cuda/sparse_attention/problems.h.
#include "kernels/cuda/sparse_attention/problems.h"

#include <ATen/CPUGeneratorImpl.h>

#include <limits>

#include "base/text.h"
#include "device/gpu.h"
#include "ops/backend.h"
#include "ops/gpu/attention.h"
#include "ops/gpu/proof.h"
#include "ops/gpu/rowwise.h"
#include "ops/gpu/views.h"
#include "ops/timed_scope.h"
#include "parallel/differentiable.h"

namespace gloam::ops {
namespace {

namespace cuda = kernels::cuda;
using cuda::BFloat16;
using cuda::kMostHeads;

constexpr int64_t kWeightsPerKey = int64_t{2} * kMostHeads;  // see cuda::KeyWeights

// The backward pass takes the queries in chunks, whose temporaries are at most about this much,
constexpr int64_t kChunkBytes = int64_t{3} << 30;
// and whose queries fill the multiprocessors at most so many times. More would add to the zeros in their weights.
constexpr int64_t kMostChunkWaves = 16;
constexpr int64_t kMatmulWaves = 4;

// While a chunk's keys are at most this many times a query's slots, one matmul over all of them, mostly zeros, is
// faster than a row of gradient for each slot, which must be written and read again.
constexpr int64_t kMostKeysPerSlot = 3;

// [queries, 2], int32, as cuda::KeySpan
Tensor spans_of(const Runs& runs, const Tensor& queries) {
  const Tensor spans = at::empty({queries.size(0), 2}, at::dtype(at::kInt).pinned_memory(true));
  auto* span = static_cast<cuda::KeySpan*>(spans.data_ptr());
  for (const Run& run : runs) {
    for (int64_t position = run.position; position < run.reach(); ++position) {
      *span++ = {static_cast<int32_t>(run.first_key), static_cast<int32_t>(position + 1)};
    }
  }
  return spans.to(queries.device(), at::kInt, /*non_blocking=*/true);
}

// What both passes read, for some of the queries. Its members are in the order in which they are saved.
struct Operands {
  Tensor queries, rope_parts, keys, selection, spans, out, statistics;

  static Operands from(const Tensors& saved) {
    return {saved[0], saved[1], saved[2], saved[3], saved[4], saved[5], saved[6]};
  }
  Tensors list() const { return {queries, rope_parts, keys, selection, spans, out, statistics}; }

  Operands part(Range rows) const {
    const auto cut = [rows](const Tensor& tensor) { return tensor.defined() ? rows_of(tensor, rows) : tensor; };
    return {cut(queries), cut(rope_parts), keys, cut(selection), cut(spans), cut(out), cut(statistics)};
  }

  int64_t slots() const { return selection.defined() ? selection.size(1) : 0; }

  cuda::SparseKeys keys_view() const {
    return {.rows = device_rows<const BFloat16>(keys),
            .spans = static_cast<const cuda::KeySpan*>(spans.const_data_ptr()),
            .selection = device_rows<const int32_t>(selection),
            .slots = static_cast<int32_t>(slots()),
            .latent = static_cast<int32_t>(queries.size(2)),
            .rope_width = static_cast<int32_t>(rope_parts.size(2))};
  }

  cuda::SparseQueries queries_view(double scale) const {
    return {device_heads<const BFloat16>(queries), device_heads<const BFloat16>(rope_parts),
            static_cast<int32_t>(queries.size(0)), static_cast<int32_t>(queries.size(1)), static_cast<float>(scale)};
  }
};

// The keys that some of the queries in `rows` see.
Range keys_seen(const Runs& runs, Range rows) {
  Range keys{std::numeric_limits<int64_t>::max(), 0};
  for (const Run& run : runs) {
    const Range own = run.rows.overlap(rows);
    if (own.empty()) continue;
    keys = {std::min(keys.begin, run.first_key), std::max(keys.end, run.first_key + run.part(own).reach())};
  }
  return keys;
}

// A number of queries that leaves no multiprocessor idle.
int64_t waves_within(int64_t bytes, int64_t query_bytes) {
  const int64_t wave = gpu()->facts().multiprocessors;
  return wave * std::clamp<int64_t>(bytes / (wave * query_bytes), 1, kMostChunkWaves);
}

class SparseBackward {
 public:
  SparseBackward(Operands all, const Tensor& out_gradient, const Runs& runs, double scale, bool owns_queries)
      : all_(std::move(all)),
        runs_(runs),
        scale_(scale),
        width_(all_.keys.size(1)),
        out_gradient_(aligned_rows(out_gradient)),
        to_queries_(owns_queries ? all_.queries : at::empty(all_.queries.sizes(), all_.queries.options())),
        to_rope_parts_(at::empty(all_.rope_parts.sizes(), all_.rope_parts.options())),
        to_keys_(at::zeros(all_.keys.sizes(), float32_like(all_.keys))) {}

  Tensors run() {
    const int64_t queries = all_.queries.size(0);
    const int64_t most_keys = all_.selection.defined() ? kMostKeysPerSlot * all_.slots() : all_.keys.size(0);
    const int64_t chunk = waves_within(kChunkBytes, 2 * most_keys * kWeightsPerKey);
    factors_ = at::zeros({std::min(chunk, queries), kWeightsPerKey, width_}, all_.keys.options());
    for (const Range rows : pieces({0, queries}, chunk)) take_chunk(rows);
    return {to_queries_, to_rope_parts_, to_keys_};
  }

 private:
  // [queries, kWeightsPerKey, width]: what the weights multiply to give the keys' gradients
  Tensor factors_for(const Operands& part, const Tensor& out_gradient) const {
    const Tensor factors = factors_.narrow(0, 0, part.queries.size(0));
    const int64_t heads = part.queries.size(1);
    gpu_copy_heads(factors.narrow(1, 0, heads).narrow(2, 0, cuda::kLatent), part.queries);
    gpu_copy_heads(factors.narrow(1, 0, heads).narrow(2, cuda::kLatent, part.rope_parts.size(2)), part.rope_parts);
    gpu_copy_heads(factors.narrow(1, kMostHeads, heads).narrow(2, 0, cuda::kLatent), out_gradient);
    return factors;
  }

  void take_chunk(Range rows) {
    const Operands part = all_.part(rows);
    const Tensor out_gradient = rows_of(out_gradient_, rows);
    const Range keys = keys_seen(runs_, rows);
    const bool by_key = !part.selection.defined() || keys.size() <= kMostKeysPerSlot * part.slots();
    const at::TensorOptions options = part.keys.options();
    const Tensor weights = by_key ? at::zeros({keys.size(), rows.size(), kWeightsPerKey}, options).transpose(0, 1)
                                  : at::empty({rows.size(), part.slots(), kWeightsPerKey}, options);
    const Tensor slot_of = by_key ? Tensor() : at::full({keys.size(), rows.size()}, -1, options.dtype(at::kShort));
    const cuda::KeyWeights weights_view{device_heads<BFloat16>(weights), by_key, static_cast<int32_t>(keys.begin)};
    const cuda::SparseQueries queries = part.queries_view(scale_);
    gpu()->launch(cuda::SparseWeights{
        part.keys_view(), queries, device_heads<const BFloat16>(part.out), device_heads<const BFloat16>(out_gradient),
        device_heads<const float>(part.statistics), weights_view, device_rows<int16_t>(slot_of)});
    const Tensor factors = factors_for(part, out_gradient);  // before the queries give way to their gradient
    gpu()->launch(cuda::SparseQueryGradients{part.keys_view(), weights_view, queries.count, queries.heads,
                                             device_heads<BFloat16>(rows_of(to_queries_, rows)),
                                             device_heads<BFloat16>(rows_of(to_rope_parts_, rows))});
    if (by_key) {
      // Earlier queries see fewer keys.
      for (const Range some : pieces({0, rows.size()}, kMatmulWaves * gpu()->facts().multiprocessors)) {
        const Range seen = keys_seen(runs_, some.shifted(rows.begin));
        const Tensor own = slice_of(rows_of(weights, some), 1, seen.shifted(-keys.begin)).transpose(0, 1);
        Tensor sums = rows_of(to_keys_, seen);
        at::addmm_out(sums, sums, own.flatten(1), rows_of(factors, some).flatten(0, 1), at::kFloat);
      }
      return;
    }
    for (const Range some : pieces({0, rows.size()}, waves_within(kChunkBytes, 2 * part.slots() * width_))) {
      const Tensor by_slot = at::bmm(rows_of(weights, some), rows_of(factors, some));
      gpu()->launch(cuda::SumByKey{device_heads<const BFloat16>(by_slot),
                                   device_rows<const int16_t>(slice_of(slot_of, 1, some)),
                                   static_cast<int32_t>(keys.size()), static_cast<int32_t>(some.size()),
                                   static_cast<int32_t>(width_), device_rows<float>(rows_of(to_keys_, keys))});
    }
  }

  Operands all_;
  const Runs& runs_;
  double scale_;
  int64_t width_;
  Tensor out_gradient_;
  Tensor to_queries_, to_rope_parts_, to_keys_;
  Tensor factors_;
};

// For at most kMostHeads heads.
Tensor attend(const Tensor& queries, const Tensor& rope_parts, const Tensor& keys, const Visibility& visibility,
              double scale, const Tensor& peaks, const Savings& savings) {
  return differentiable({queries, rope_parts, keys}, [&](const Wanted&) {
    Operands operands{aligned_rows(queries),
                      aligned_rows(rope_parts),
                      aligned_rows(keys),
                      visibility.selection,
                      spans_of(visibility.runs, queries),
                      {},
                      {}};
    const Tensors results = Memo::recall(savings.memo, [&] {
      const TimedScope timed("attention");
      const Tensor out = at::empty(queries.sizes(), queries.options());
      const Tensor statistics = at::empty(resized(queries.sizes(), 2, 2), float32_like(queries));
      gpu()->launch(cuda::SparseAttention{operands.keys_view(), operands.queries_view(scale),
                                          device_heads<BFloat16>(out), device_heads<float>(statistics)});
      return Tensors{out, statistics};
    });
    operands.out = results[0];
    operands.statistics = results[1];
    raise_peaks(peaks, operands.statistics.select(2, 1));
    if (savings.rebuild_queries) operands.queries.reset();
    return Recorded{operands.out, operands.list(),
                    [runs = visibility.runs, scale, rebuild = savings.rebuild_queries](const Tensors& saved,
                                                                                       const Tensor& gradient) {
                      Operands all = Operands::from(saved);
                      if (rebuild) all.queries = aligned_rows(rebuild());
                      return SparseBackward(std::move(all), gradient, runs, scale, rebuild != nullptr).run();
                    }};
  });
}

// The last queries of a sample of `length` tokens. With `slots`, each selects that many keys at random.
double error_at(int64_t length, int64_t heads, int64_t rope_width, int64_t slots) {
  constexpr int64_t kQueries = 2;
  Visibility visibility{{{{0, kQueries}, length - kQueries, 0}}};
  if (slots > 0) {
    const Tensor order = at::rand({kQueries, length - kQueries}, at::detail::createCPUGenerator(1)).argsort(int64_t{1});
    visibility.selection =
        std::get<0>(order.narrow(1, 0, slots).sort(1)).to(at::kInt).to(compute_device()).contiguous();
  }
  return error_against_reference(
      [&](const Backend& backend, const Tensors& inputs) {
        return sparse_attention(backend, inputs[0], inputs[1], inputs[2], visibility, 0.08);
      },
      {proof_noise({kQueries, heads, cuda::kLatent}, at::kBFloat16, 1),
       proof_noise({kQueries, heads, rope_width}, at::kBFloat16, 2),
       proof_noise({length, cuda::kLatent + rope_width}, at::kBFloat16, 3)});
}

}  // namespace

double sparse_backward_bytes(int64_t length, int64_t slots, int64_t width) {
  const int64_t queries = std::min(length, kMostChunkWaves * kTypicalMultiprocessors);
  const int64_t columns =
      slots > 0 && length > kMostKeysPerSlot * slots ? slots * (width + kWeightsPerKey) : length * kWeightsPerKey;
  return static_cast<double>(std::min(2 * queries * columns, kChunkBytes * 4 / 3) +
                             2 * queries * kWeightsPerKey * width);
}

Tensor sparse_attention_on_gpu(const Tensor& queries, const Tensor& rope_queries, const Tensor& keys,
                               const Visibility& visibility, double scale, const Tensor& peaks,
                               const Savings& savings) {
  const int64_t heads = queries.size(1);
  const int64_t rope_width = rope_queries.size(2);
  const int64_t slots = visibility.selection.defined() ? visibility.selection.size(1) : 0;
  const std::string what = concat("absorbed attention with ", heads, " heads of ", queries.size(2), " + ", rope_width,
                                  " channels", slots > 0 ? concat(" and top-", slots) : "");
  cuda::SparseAttention sizes;
  sizes.keys.latent = static_cast<int32_t>(queries.size(2));
  sizes.keys.rope_width = static_cast<int32_t>(rope_width);
  if (!gpu()->solves(sizes) || scale <= 0 || slots > std::numeric_limits<int16_t>::max()) {
    warn_of_reference(what);
    return {};
  }
  const auto error = [&] {
    const double by_key = error_at(slots + 200, heads, rope_width, slots);
    return slots > 0 && by_key <= kProofTolerance ? error_at(kMostKeysPerSlot * slots + 200, heads, rope_width, slots)
                                                  : by_key;
  };
  if (!prove_once(what, error)) return {};

  if (heads <= kMostHeads) return attend(queries, rope_queries, keys, visibility, scale, peaks, savings);
  Tensors parts;
  for (const Range group : pieces({0, heads}, kMostHeads)) {
    parts.push_back(attend(slice_of(queries, 1, group), slice_of(rope_queries, 1, group), keys, visibility, scale,
                           peaks.defined() ? rows_of(peaks, group) : peaks, {savings.memo}));
  }
  return at::cat(parts, 1);
}

}  // namespace gloam::ops
