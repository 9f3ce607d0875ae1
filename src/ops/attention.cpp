#include "ops/attention.h"

#include "base/error.h"
#include "kernels/cpu/attention/decode_attention.h"
#include "kernels/cpu/attention/query_blocks.h"
#include "kernels/cpu/attention/sparse_attention.h"
#include "kernels/cpu/rowwise.h"
#include "ops/gpu/attention.h"
#include "ops/gpu/rowwise.h"
#include "ops/reference/attention.h"
#include "ops/timed_scope.h"
#include "ops/views.h"
#include "parallel/differentiable.h"

namespace gloam::ops {
namespace {

// The kernels index memory with these, and a selection that is replayed may come from anywhere.
void check_positions(const char* operation, const Runs& runs, kernels::Selection selection) {
  for (const Run& run : runs) {
    for (int64_t row = run.rows.begin; row < run.rows.end; ++row) {
      const std::span<const int32_t> positions = selection.of(row);
      if (positions.empty()) continue;
      const bool ascending = std::ranges::adjacent_find(positions, std::greater_equal{}) == positions.end();
      require(ascending && positions.front() >= 0 && positions.back() <= run.position_of(row), operation,
              ": the selection of query ", row, " is not an ascending list of positions from 0 to ",
              run.position_of(row));
    }
  }
}

void check_visibility(const char* operation, const Visibility& visibility, int64_t queries, int64_t keys) {
  check_runs(operation, visibility.runs, queries, keys);
  require(!visibility.decoding || std::ssize(visibility.runs) == queries, operation, ": in decoding, ",
          visibility.runs.size(), " runs cannot have ", queries, " queries");
  const Tensor& selection = visibility.selection;
  if (!selection.defined()) return;
  require(selection.dim() == 2 && selection.size(0) == queries && selection.scalar_type() == at::kInt &&
              selection.is_contiguous(),
          operation, ": wanted a contiguous int32 selection for ", queries, " queries, and was given ",
          selection.scalar_type(), " ", selection.sizes());
  if (!selection.is_cpu()) return;
  check_positions(operation, visibility.runs, {selection.const_data_ptr<int32_t>(), selection.size(1)});
}

bool takes_gpu_kernel(const Backend& backend, const Tensor& queries) {
  return backend.uses_gpu_kernel(queries) && queries.scalar_type() == at::kBFloat16 && queries.numel() > 0;
}

// What a kernel's backward pass needs of its forward pass, in the order in which it is saved.
enum Saved : uint8_t { kQueries, kSecond, kThird, kSelection, kOut, kStatistics, kScores };

// Returns all of that. `kernel` is given it, and fills the last two.
Tensors run_forward(Tensors inputs, const Tensor& selection, int64_t out_width, Memo* memo,
                    const std::function<void(const Tensors&)>& kernel) {
  for (Tensor& input : inputs) input = with_contiguous_rows(input);
  const Tensor& queries = inputs[kQueries];
  const auto all_with = [&](const Tensors& results) {
    return Tensors{queries, inputs[kSecond], inputs[kThird], selection, results[0], results[1]};
  };
  return all_with(Memo::recall(memo, [&] {
    const TimedScope timed("attention");
    Tensors results{at::empty(resized(queries.sizes(), 2, out_width), queries.options()),
                    at::empty(resized(queries.sizes(), 2, 2), float32_like(queries))};
    kernel(all_with(results));
    return results;
  }));
}

kernels::Visibility visibility_view(const Runs& runs, const Tensor& selection) {
  if (!selection.defined()) return {runs, {}};
  return {runs, {selection.const_data_ptr<int32_t>(), selection.size(1)}};
}

bool keeps_scores(const Savings& savings, const Visibility& visibility, const Wanted& wanted) {
  return savings.keeps_scores && savings.memo == nullptr && visibility.selection.defined() &&
         std::ranges::count(wanted, true) > 0;
}

// As on a GPU, the operands of a bfloat16 run's matmuls are rounded to that.
bool may_round(const Backend& backend, const Tensor& keys) {
  return backend.type == at::kBFloat16 && keys.scalar_type() == at::kBFloat16;
}

kernels::FlashAttention flash_problem(const Backend& backend, const Tensors& saved, const Runs& runs, double scale) {
  return {.queries = heads_view(saved[kQueries]),
          .keys = heads_view(saved[kSecond]),
          .values = heads_view(saved[kThird]),
          .visibility = visibility_view(runs, saved[kSelection]),
          .scale = static_cast<float>(scale),
          .out = heads_view(saved[kOut]),
          .statistics = heads_view(saved[kStatistics]),
          .may_round = may_round(backend, saved[kSecond])};
}

Tensor decode(const Backend& backend, const Tensors& inputs, const Visibility& visibility, double scale) {
  const auto kernel = [&](const Tensors& all) {
    kernels::decode_attention(flash_problem(backend, all, visibility.runs, scale));
  };
  return run_forward(inputs, visibility.selection, inputs[kThird].size(2), nullptr, kernel)[kOut];
}

// For gradients of keys, of which the kernel writes those that some query sees.
Tensor room_for_keys(const Runs& runs, at::IntArrayRef shape, const at::TensorOptions& options) {
  const auto is_whole = [](const Run& run) { return run.position == 0 && run.first_key == run.rows.begin; };
  const bool all_are_seen = !runs.empty() && runs.back().rows.end == shape[0] && std::ranges::all_of(runs, is_whole);
  return all_are_seen ? at::empty(shape, options) : at::zeros(shape, options);
}

// From a gradient for each head to that of what groups of neighbouring heads share.
Tensor sum_by_group(const Tensor& per_head, const Tensor& shared) {
  Tensor sums = at::empty(shared.sizes(), shared.options());
  if (sums.numel() == 0) return sums;
  kernels::sum_rows(matrix_view(per_head.flatten(0, 1)), nullptr, per_head.numel() / sums.numel(),
                    matrix_view(sums.flatten(0, -2)));
  return sums;
}

Tensors flash_backward(const Backend& backend, const Tensors& saved, const Tensor& gradient, const Runs& runs,
                       double scale) {
  const Tensor& queries = saved[kQueries];
  const int64_t heads = queries.size(1);
  const int64_t key_heads = saved[kSecond].size(1);
  const auto for_each_head = [&](const Tensor& shared) {
    return room_for_keys(runs, resized(shared.sizes(), 1, heads),
                         heads == key_heads ? shared.options() : float32_like(shared));
  };
  const auto by_group = [&](const Tensor& per_head, const Tensor& shared) {
    return heads == key_heads ? per_head : sum_by_group(per_head, shared);
  };
  const Tensor incoming = with_contiguous_rows(gradient);
  const Tensor to_queries = at::empty(queries.sizes(), queries.options());
  const Tensor to_keys = for_each_head(saved[kSecond]);
  const Tensor to_values = for_each_head(saved[kThird]);
  kernels::flash_attention_backward(
      flash_problem(backend, saved, runs, scale),
      {heads_view(incoming), heads_view(to_queries), heads_view(to_keys), heads_view(to_values)});
  return {to_queries, by_group(to_keys, saved[kSecond]), by_group(to_values, saved[kThird])};
}

// saved: as for flash attention, but the second tensor has both keys and values, and the third the keys' RoPE parts
kernels::FlashAttention expanded_problem(const Backend& backend, const Tensors& saved, const Tensor& scores,
                                         const Runs& runs, double scale) {
  Tensors apart = saved;
  const int64_t content = saved[kQueries].size(2) - saved[kThird].size(1);
  apart[kSecond] = saved[kSecond].slice(2, 0, content);
  apart[kThird] = saved[kSecond].slice(2, content);
  kernels::FlashAttention problem = flash_problem(backend, apart, runs, scale);
  problem.key_endings = matrix_view(saved[kThird]);
  problem.scores = float_data(scores);
  return problem;
}

Tensors expanded_backward(const Backend& backend, const Runs& runs, double scale, const Tensors& saved,
                          const Tensor& gradient) {
  const Tensor& expanded = saved[kSecond];
  const Tensor incoming = with_contiguous_rows(gradient);
  const Tensor to_queries = at::empty(saved[kQueries].sizes(), saved[kQueries].options());
  const Tensor to_expanded = room_for_keys(runs, expanded.sizes(), expanded.options());
  const Tensor to_rope_parts =
      room_for_keys(runs, resized(expanded.sizes(), 2, saved[kThird].size(1)), float32_like(expanded));
  const kernels::FlashAttention problem = expanded_problem(backend, saved, saved[kScores], runs, scale);
  const Tensors halves = to_expanded.tensor_split(Shape{problem.keys.width}, 2);
  kernels::flash_attention_backward(problem, {heads_view(incoming), heads_view(to_queries), heads_view(halves[0]),
                                              heads_view(halves[1]), heads_view(to_rope_parts)});
  return {to_queries, to_expanded, sum_by_group(to_rope_parts, saved[kThird])};
}

kernels::SparseAttention sparse_problem(const Tensors& saved, const Tensor& scores, const Runs& runs, double scale) {
  return {.queries = heads_view(saved[kQueries]),
          .rope_queries = heads_view(saved[kSecond]),
          .keys = matrix_view(saved[kThird]),
          .visibility = visibility_view(runs, saved[kSelection]),
          .scale = static_cast<float>(scale),
          .out = heads_view(saved[kOut]),
          .statistics = heads_view(saved[kStatistics]),
          .scores = float_data(scores)};
}

Tensor table_of(const Tensor& keys, const kernels::KeyLayout& layout) {
  Tensor table = layout.paired ? at::zeros({keys.size(0), 2 * layout.stride()}, keys.options())
                               : at::zeros({keys.size(0), layout.stride()}, float32_like(keys));
  table.narrow(1, 0, keys.size(1)).copy_(keys);
  return table;
}

Tensors sparse_backward(Tensors saved, const Tensor& gradient, const Runs& runs, double scale,
                        const std::function<Tensor()>& rebuild_queries) {
  const Tensor incoming = with_contiguous_rows(gradient);
  if (rebuild_queries) saved[kQueries] = rebuild_queries().contiguous();
  // Rebuilt queries are nobody else's, and so can give way to their gradient.
  const Tensor to_queries =
      rebuild_queries ? saved[kQueries] : at::empty(saved[kQueries].sizes(), saved[kQueries].options());
  const Tensor to_rope_parts = at::empty(saved[kSecond].sizes(), saved[kSecond].options());
  const int64_t width = to_queries.size(2) + to_rope_parts.size(2);
  const Tensor to_keys = at::zeros({saved[kThird].size(0), kernels::padded_stride(width)}, float32_like(incoming));
  kernels::sparse_attention_backward(
      sparse_problem(saved, saved[kScores], runs, scale),
      {heads_view(incoming), heads_view(to_queries), heads_view(to_rope_parts), matrix_view(to_keys)});
  return {to_queries, to_rope_parts, to_keys.narrow(1, 0, width)};
}

}  // namespace

void raise_peaks(const Tensor& peaks, const Tensor& logits) {
  if (peaks.defined() && logits.numel() > 0) peaks.copy_(at::maximum(peaks, logits.amax(0)));
}

void check_runs(const char* operation, const Runs& runs, int64_t queries, int64_t keys) {
  int64_t row = 0;
  for (const Run& run : runs) {
    require(run.rows.begin == row && run.rows.size() >= 0, operation, ": a run starts at query ", run.rows.begin,
            ", not at ", row);
    require(run.position >= 0 && run.first_key >= 0 && run.first_key + run.reach() <= keys, operation,
            ": a run reaches key ", run.first_key + run.reach(), " of ", keys);
    row = run.rows.end;
  }
  require(row == queries, operation, ": the runs cover ", row, " of ", queries, " queries");
}

Tensors keys_and_values(const Backend& backend, const Tensor& expanded, const Tensor& rope_parts, int64_t content) {
  const Tensor shared = rope_parts.unsqueeze(1).expand({-1, expanded.size(1), -1});
  const Shape widths{content, expanded.size(2) - content};
  if (!takes_gpu_kernel(backend, expanded)) {
    const Tensors parts = expanded.split_with_sizes(widths, 2);
    return {at::cat({parts[0], shared}, 2), parts[1].contiguous()};
  }
  const auto joined = [](const Tensors& parts) {
    Shape sizes;
    for (const Tensor& part : parts) sizes.push_back(part.size(2));
    const Tensor whole = at::empty(resized(parts[0].sizes(), 2, c10::sum_integers(sizes)), parts[0].options());
    const Tensors places = whole.split_with_sizes(sizes, 2);
    for (size_t index = 0; index < parts.size(); ++index) gpu_copy_heads(places[index], parts[index]);
    return whole;
  };
  return differentiable_many({expanded, shared}, [&](const Wanted&) {
    const Tensors parts = expanded.split_with_sizes(widths, 2);
    return RecordedMany{{joined({parts[0], shared}), joined({parts[1]})},
                        {},
                        [joined, content](const Tensors& /*saved*/, const Tensors& to) {
                          return Tensors{joined({to[0].narrow(2, 0, content), to[1]}), to[0].slice(2, content)};
                        }};
  });
}

int64_t kept_scores(int64_t heads, int64_t slots) { return slots * round_up(heads, kernels::kPadding); }

int64_t kept_expanded_scores(int64_t heads, int64_t queries) {
  return heads * kernels::kept_flash_scores(Runs{{.rows = {0, queries}}});
}

Runs blocks_of(const Runs& runs, int64_t size) { return kernels::blocks_of(runs, size); }

Tensor flash_attention(const Backend& backend, const Tensor& queries, const Tensor& keys, const Tensor& values,
                       const Visibility& visibility, double scale, const Tensor& peaks, const Savings& savings) {
  require(queries.dim() == 3 && keys.dim() == 3 && values.dim() == 3 && queries.size(2) == keys.size(2) &&
              keys.sizes().slice(0, 2) == values.sizes().slice(0, 2) && queries.size(1) % keys.size(1) == 0,
          "flash_attention: queries ", queries.sizes(), ", keys ", keys.sizes(), " and values ", values.sizes(),
          " do not fit");
  check_visibility("flash_attention", visibility, queries.size(0), keys.size(0));
  if (takes_gpu_kernel(backend, queries)) {
    Tensor out = flash_attention_on_gpu(queries, keys, values, visibility, scale, peaks, savings.memo);
    if (out.defined()) return out;
  }
  if (!backend.uses_cpu_kernel(queries)) {
    return flash_attention_reference(queries, keys, values, visibility, scale, peaks);
  }
  if (visibility.decoding) return decode(backend, {queries, keys, values}, visibility, scale);

  return differentiable({queries, keys, values}, [&](const Wanted&) {
    const Tensors tensors = run_forward(
        {queries, keys, values}, visibility.selection, values.size(2), savings.memo,
        [&](const Tensors& all) { kernels::flash_attention(flash_problem(backend, all, visibility.runs, scale)); });
    raise_peaks(peaks, tensors[kStatistics].select(2, 1));
    return Recorded{tensors[kOut], tensors,
                    [backend, runs = visibility.runs, scale](const Tensors& saved, const Tensor& gradient) {
                      return flash_backward(backend, saved, gradient, runs, scale);
                    }};
  });
}

Tensor expanded_attention(const Backend& backend, const Tensor& queries, const Tensor& expanded,
                          const Tensor& rope_parts, const Visibility& visibility, double scale, const Tensor& peaks,
                          const Savings& savings) {
  require(queries.dim() == 3 && expanded.dim() == 3 && rope_parts.dim() == 2 && queries.size(1) == expanded.size(1) &&
              rope_parts.size(0) == expanded.size(0) &&
              Range{0, expanded.size(2)}.contains(queries.size(2) - rope_parts.size(1)),
          "expanded_attention: queries ", queries.sizes(), ", keys and values ", expanded.sizes(), " and RoPE parts ",
          rope_parts.sizes(), " do not fit");
  const int64_t content = queries.size(2) - rope_parts.size(1);
  if (!backend.uses_cpu_kernel(queries) || visibility.decoding) {
    const Tensors apart = keys_and_values(backend, expanded, rope_parts, content);
    return flash_attention(backend, queries, apart[0], apart[1], visibility, scale, peaks, savings);
  }
  check_visibility("expanded_attention", visibility, queries.size(0), expanded.size(0));
  return differentiable({queries, expanded, rope_parts}, [&](const Wanted& wanted) {
    Tensor scores;
    if (keeps_scores(savings, visibility, wanted)) {
      scores = at::empty({queries.size(1), kernels::kept_flash_scores(visibility.runs)}, float32_like(queries));
    }
    Tensors tensors =
        run_forward({queries, expanded, rope_parts}, visibility.selection, expanded.size(2) - content, savings.memo,
                    [&](const Tensors& all) {
                      kernels::flash_attention(expanded_problem(backend, all, scores, visibility.runs, scale));
                    });
    raise_peaks(peaks, tensors[kStatistics].select(2, 1));
    tensors.push_back(scores);
    return Recorded{tensors[kOut], tensors, std::bind_front(expanded_backward, backend, visibility.runs, scale)};
  });
}

Tensor sparse_attention(const Backend& backend, const Tensor& queries, const Tensor& rope_queries, const Tensor& keys,
                        const Visibility& visibility, double scale, const Tensor& peaks, const Savings& savings) {
  require(queries.dim() == 3 && rope_queries.dim() == 3 && keys.dim() == 2 &&
              queries.sizes().slice(0, 2) == rope_queries.sizes().slice(0, 2) &&
              keys.size(1) == queries.size(2) + rope_queries.size(2),
          "sparse_attention: queries ", queries.sizes(), ", RoPE parts ", rope_queries.sizes(), " and keys ",
          keys.sizes(), " do not fit");
  check_visibility("sparse_attention", visibility, queries.size(0), keys.size(0));
  if (takes_gpu_kernel(backend, queries)) {
    Tensor out = sparse_attention_on_gpu(queries, rope_queries, keys, visibility, scale, peaks, savings);
    if (out.defined()) return out;
  }
  if (!backend.uses_cpu_kernel(queries)) {
    return sparse_attention_reference(queries, rope_queries, keys, visibility, scale, peaks);
  }
  if (visibility.decoding) {
    const Tensor head = keys.unsqueeze(1);
    return decode(backend, {at::cat({queries, rope_queries}, 2), head, head.narrow(2, 0, queries.size(2))}, visibility,
                  scale);
  }

  return differentiable({queries, rope_queries, keys}, [&](const Wanted& wanted) {
    const Tensor table =
        table_of(keys, kernels::sparse_key_layout(queries.size(2), rope_queries.size(2), may_round(backend, keys)));
    const Tensor& selection = visibility.selection;
    Tensor scores;
    if (keeps_scores(savings, visibility, wanted)) {
      scores = at::empty({queries.size(0), kept_scores(queries.size(1), selection.size(1))}, float32_like(queries));
    }
    Tensors tensors = run_forward(
        {queries, rope_queries, table}, selection, queries.size(2), savings.memo,
        [&](const Tensors& all) { kernels::sparse_attention(sparse_problem(all, scores, visibility.runs, scale)); });
    raise_peaks(peaks, tensors[kStatistics].select(2, 1));
    if (savings.rebuild_queries) tensors[kQueries].reset();
    tensors.push_back(scores);
    return Recorded{tensors[kOut], tensors,
                    [runs = visibility.runs, scale, rebuild = savings.rebuild_queries](const Tensors& saved,
                                                                                       const Tensor& gradient) {
                      return sparse_backward(saved, gradient, runs, scale, rebuild);
                    }};
  });
}

}  // namespace gloam::ops
