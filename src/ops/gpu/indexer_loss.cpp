#include "ops/gpu/indexer_loss.h"

#include "base/text.h"
#include "device/gpu.h"
#include "kernels/cuda/indexer/loss.h"
#include "ops/backend.h"
#include "ops/gpu/proof.h"
#include "ops/gpu/views.h"

namespace gloam::ops {
namespace {

namespace cuda = kernels::cuda;

// Tensor cores want the rows of a matmul to start at multiples of 16 bytes, so a block may score a few keys too many.
constexpr int64_t kColumnStep = 8;

Tensor with_spare_rows(const Tensor& keys) {
  return at::constant_pad_nd(keys.to(at::kBFloat16), {0, 0, 0, kColumnStep});
}

// The keys that a block scores: [columns, width] for all its queries, or [queries, columns, width].
struct Columns {
  Range rows;
  Tensor gathered_rows;  // flattened; undefined if the block takes all of `rows`
  Tensor keys;

  // positions: [queries, columns], with -1 in unused slots, or undefined for the first `count` of the sample
  Columns(const Tensor& all, int64_t first_key, int64_t count, const Tensor& positions)
      : rows{first_key, first_key + round_up(count, kColumnStep)}, keys(rows_of(all, rows)) {
    if (!positions.defined()) return;
    gathered_rows = positions.clamp_min(0).flatten();
    keys = keys.index_select(0, gathered_rows).unflatten(0, positions.sizes());
  }

  // [queries, heads, width] to [queries, heads, columns], in float32
  Tensor score(const Tensor& queries) const {
    if (gathered_rows.defined()) return at::bmm(queries, keys.mT(), at::kFloat);
    return at::mm(queries.flatten(0, 1), keys.t(), at::kFloat).unflatten(0, queries.sizes().slice(0, 2));
  }

  // Sets the queries' gradients, and adds to those of all keys.
  void score_backward(const Tensor& queries, const Tensor& to_scores, Tensor to_queries,
                      const Tensor& to_all_keys) const {
    Tensor to_keys = rows_of(to_all_keys, rows);
    if (gathered_rows.defined()) {
      at::bmm_out(to_queries, to_scores, keys, at::kFloat);
      to_keys.index_add_(0, gathered_rows, at::bmm(to_scores.mT(), queries, at::kFloat).flatten(0, 1));
      return;
    }
    to_queries = to_queries.flatten(0, 1);
    at::mm_out(to_queries, to_scores.flatten(0, 1), keys, at::kFloat);
    at::addmm_out(to_keys, to_keys, to_scores.flatten(0, 1).t(), queries.flatten(0, 1), at::kFloat);
  }
};

// The first queries of a sample see few keys, and two later ones select the first few pools of many.
double proof_error(const Student& sizes, const Teacher& teacher_sizes) {
  constexpr int64_t kPools = 5;
  constexpr int64_t kLate = 300;
  const int64_t size = sizes.pool_size;
  const int64_t early = 2 * size + 1;
  const Runs runs{{{0, early}, 0, 0}, {{early, early + 2}, kLate * size, 3}};
  const Tensor selection = at::full({early + 2, (kPools + 1) * size - 1}, -1, at::kInt);
  for (const Run& run : runs) {
    for (int64_t row = run.rows.begin; row < run.rows.end; ++row) {
      const int64_t seen = run.position_of(row) + 1;
      const Tensor own =
          at::cat({at::arange(std::min(seen / size, kPools) * size), at::arange(seen / size * size, seen)});
      selection[row].narrow(0, 0, own.numel()).copy_(own);
    }
  }
  const auto noise = [](const Tensor& like, int64_t rows, uint64_t seed) {
    return proof_noise(resized(like.sizes(), 0, rows), at::kBFloat16, seed);
  };
  const int64_t keys = 3 + runs.back().reach();
  const Teacher teacher{noise(teacher_sizes.queries, early + 2, 1), noise(teacher_sizes.keys, keys, 2),
                        teacher_sizes.scale};
  const Visibility visibility{runs, selection.to(compute_device())};
  const auto& [queries, weights, student_keys] = sizes.inputs;
  return error_against_reference(
      [&](const Backend& backend, const Tensors& in) {
        return indexer_loss(backend, {{in[0], in[1], in[2]}, size, kPools}, teacher, visibility, INT64_MAX);
      },
      {noise(queries, early + 2, 3).to(at::kFloat),
       noise(weights, early + 2, 4).to(at::kFloat) / std::sqrt(queries.size(1) * queries.size(2)),
       noise(student_keys, keys, 5).to(at::kFloat)});
}

}  // namespace

bool has_indexer_loss_kernel(const Student& student, const Teacher& teacher) {
  const int64_t heads = teacher.queries.size(1);
  const std::string what = concat("the loss of an indexer with ", counted(student.inputs.queries.size(1), "head"),
                                  " and pools of ", student.pool_size, ", for attention with ", counted(heads, "head"));
  if (!gpu()->solves(cuda::IndexerLoss{.teacher_heads = static_cast<int32_t>(heads)})) {
    warn_of_reference(what);
    return false;
  }
  return prove_once(what, [&] { return proof_error(student, teacher); });
}

Tensors indexer_loss_on_gpu(const Student& student, const Teacher& teacher, const Tensor& selection,
                            const std::vector<LossBlock>& blocks) {
  const Tensor teacher_queries = teacher.queries.detach().to(at::kBFloat16);
  const Tensor teacher_keys = with_spare_rows(teacher.keys.detach());
  const Tensor queries = student.inputs.queries.to(at::kBFloat16);
  const Tensor weights = student.inputs.weights.contiguous();
  const Tensor keys = with_spare_rows(student.inputs.keys);
  const Tensor to_queries = weights.new_zeros(queries.sizes());
  const Tensor to_weights = weights.new_zeros(weights.sizes());
  const Tensor to_keys = weights.new_zeros(keys.sizes());
  const Tensor losses = weights.new_zeros({queries.size(0)});
  const int64_t size = student.pool_size;
  for (const auto& [run, gathers] : blocks) {
    const Tensor own = selection.defined() ? rows_of(selection, run.rows) : Tensor();
    Tensor own_pools;
    if (gathers) own_pools = size == 1 ? own : own.slice(1, 0, own.size(1) / size * size, size).floor_divide(size);
    const Tensor logits = Columns(teacher_keys, run.first_key, run.reach(), gathers ? own : Tensor())
                              .score(rows_of(teacher_queries, run.rows));
    const Columns pools(keys, run.first_key, ceil_div(run.reach(), size), own_pools);
    const Tensor dots = pools.score(rows_of(queries, run.rows));
    const Tensor to_dots = queries.new_zeros(dots.sizes());
    const Tensor scratch = dots.new_empty(resized(dots.sizes(), 1, 2));
    gpu()->launch(cuda::IndexerLoss{.queries = static_cast<int32_t>(run.rows.size()),
                                    .first_position = static_cast<int32_t>(run.position),
                                    .teacher_heads = static_cast<int32_t>(logits.size(1)),
                                    .student_heads = static_cast<int32_t>(dots.size(1)),
                                    .pool_size = static_cast<int32_t>(size),
                                    .slots = own.defined() ? static_cast<int32_t>(own.size(1)) : 0,
                                    .selection = device_rows<const int32_t>(own),
                                    .gathered = gathers,
                                    .scale = static_cast<float>(teacher.scale),
                                    .logits = device_heads<const float>(logits),
                                    .dots = device_heads<const float>(dots),
                                    .weights = device_rows<const float>(rows_of(weights, run.rows)),
                                    .scratch = device_heads<float>(scratch),
                                    .losses = device_data<float>(rows_of(losses, run.rows)),
                                    .dot_gradients = device_heads<cuda::BFloat16>(to_dots),
                                    .weight_gradients = device_rows<float>(rows_of(to_weights, run.rows))});
    pools.score_backward(rows_of(queries, run.rows), to_dots, rows_of(to_queries, run.rows), to_keys);
  }
  return {to_queries, to_weights, rows_of(to_keys, {0, student.inputs.keys.size(0)}), losses.sum()};
}

}  // namespace gloam::ops
