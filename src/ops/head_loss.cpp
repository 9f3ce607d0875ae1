#include "ops/head_loss.h"

#include "kernels/cpu/rowwise.h"
#include "ops/lora_matmul.h"
#include "ops/backend.h"
#include "ops/gpu/dense_matmul.h"
#include "ops/gpu/operands.h"
#include "ops/scatter.h"
#include "ops/views.h"

namespace gloam::ops {
namespace {

Tensor log_sum_exp(const Tensor& logits) {
  if (!uses_cpu_kernel(logits)) return logits.logsumexp(1);
  const Tensor log_sums = at::empty({logits.size(0)}, logits.options());
  kernels::log_sum_exp(matrix_view(logits), float_data(log_sums));
  return log_sums;
}

void to_probabilities(const Tensor& logits, const Tensor& log_sums) {
  if (uses_cpu_kernel(logits)) return kernels::exponentiate(matrix_view(logits), float_data(log_sums));
  logits.sub_(log_sums.unsqueeze(1)).exp_();
}

// Where each row's target is among this rank's logits. Both are [rows, 1].
struct Columns {
  Tensor index;
  Tensor held;  // if not, the index is that of some other logit

  Columns(const Tensor& targets, const VocabularyShard& shard, int64_t width) {
    const Tensor ids = (targets - shard.first_id).unsqueeze(1);
    index = ids.clamp(0, width - 1);
    held = ids == index;
  }
};

// From this rank's log-sums and logits of the targets, to the log-sums of all logits and log p(target).
std::pair<Tensor, Tensor> combine(const Tensor& log_sums, const Tensor& picked, const Columns& columns,
                                  const Group& group) {
  const Tensor own = at::stack({log_sums, at::where(columns.held, picked, 0.0).squeeze(1)});
  const Tensor all = group.all_gather(own.unsqueeze(0), Counts(group.size(), 1));  // [ranks, 2, rows]
  const Tensor whole = all.select(1, 0).logsumexp(0);
  return {whole, all.select(1, 1).sum(0) - whole};
}

// Some rows, and where their results go.
struct Chunk {
  Tensor x;
  Tensor targets;
  Tensor logprobs;
  Tensor x_gradient;  // undefined if it is not wanted
};

void take_chunk(const Chunk& chunk, const Weight& weight, const VocabularyShard& shard, const Wanted& wanted,
                Tensors& gradients) {
  const AdaptedProduct product({weight}, {{0, {0, weight.outer()}, {0, chunk.x.size(0)}, 0}});
  const Side inner = product.enter(chunk.x.unsqueeze(1), Direction::kOutward);
  const Tensor logits = product.cross(inner, Direction::kOutward, at::kFloat).squeeze(1);
  const Columns columns(chunk.targets, shard, logits.size(1));
  const auto [log_sums, logprobs] = combine(log_sum_exp(logits), logits.gather(1, columns.index), columns, shard.group);
  chunk.logprobs.copy_(logprobs);
  if (std::ranges::count(wanted, true) == 0) return;

  to_probabilities(logits, log_sums);
  logits.scatter_add_(1, columns.index, -columns.held.to(at::kFloat));
  const Side outer = product.enter(logits.unsqueeze(1), Direction::kInward);
  product.add_gradients(inner, outer, wanted, gradients);
  if (wanted.back()) chunk.x_gradient.copy_(product.cross(outer, Direction::kInward, chunk.x.scalar_type()).squeeze(1));
}

// The same in few passes over the logits, whose gradient is rounded to bfloat16 as it is written.
void take_chunk_on_gpu(const Chunk& chunk, const Weight& weight, const VocabularyShard& shard, const Wanted& wanted,
                       Tensors& gradients) {
  const DenseProduct product({weight}, {{0, weight.outer()}});
  const DenseProduct::Side inner = product.enter({chunk.x}, Direction::kOutward);
  Tensor logits = product.cross(inner, Direction::kOutward, at::kFloat).front();
  const Columns columns(chunk.targets, shard, logits.size(1));
  const Tensor picked = logits.gather(1, columns.index);
  logits = logits.log_softmax(1);
  Tensor picked_logprobs = logits.gather(1, columns.index);
  if (shard.group.alone()) {
    chunk.logprobs.copy_(picked_logprobs.squeeze(1));
  } else {
    const Tensor own_log_sums = (picked - picked_logprobs).squeeze(1);
    const auto [log_sums, logprobs] = combine(own_log_sums, picked, columns, shard.group);
    chunk.logprobs.copy_(logprobs);
    picked_logprobs = logits.add_((own_log_sums - log_sums).unsqueeze(1)).gather(1, columns.index);
  }
  if (std::ranges::count(wanted, true) == 0) return;

  Tensor to_logits = at::empty(logits.sizes(), logits.options().dtype(at::kBFloat16));
  at::exp_out(to_logits, std::exchange(logits, {}));
  scatter_distinct(to_logits, 1, columns.index,
                   (picked_logprobs.exp() - columns.held.to(at::kFloat)).to(at::kBFloat16));
  const DenseProduct::Side outer = product.enter({to_logits}, Direction::kInward);
  product.add_gradients(inner, outer, wanted, gradients);
  if (wanted.back()) chunk.x_gradient.copy_(product.cross(outer, Direction::kInward, chunk.x.scalar_type()).front());
}

}  // namespace

HeadLoss head_loss(const Tensor& x, const Weight& weight, const Tensor& targets, const VocabularyShard& shard,
                   std::optional<int64_t> most_logits) {
  const int64_t rows = x.size(0);
  require(targets.sizes().equals({rows}), "head_loss: ", rows, " rows, but targets of shape ", targets.sizes());
  // Shards differ in size, and the ranks must cut the rows alike.
  const auto widest = shard.group.all_reduce(index_tensor({weight.outer()}), Reduction::kMax).item<int64_t>();
  const int64_t chunks =
      std::min(rows, ceil_div(rows * widest, most_logits.value_or(most_logits_at_once(widest, !x.is_cpu()))));

  HeadLoss result{at::empty({rows}, float32_like(x)), {}};
  result.loss = differentiable({weight.base.values, weight.a, weight.b, x}, [&](const Wanted& wanted) {
    const Tensor x_gradient = wanted.back() ? at::empty(x.sizes(), x.options()) : Tensor();
    Tensors gradients(wanted.size() - 1);
    const bool on_gpu = uses_gpu_kernel(x);
    Weight used = weight;
    if (on_gpu) used.base = to_bfloat16(weight.base);  // once for all chunks
    for (int64_t index = 0; index < chunks; ++index) {
      const auto part = [own = share(rows, chunks, index)](const Tensor& all) {
        return all.defined() ? rows_of(all, own) : all;
      };
      const Chunk chunk{part(x), part(targets), part(result.logprobs), part(x_gradient)};
      (on_gpu ? take_chunk_on_gpu : take_chunk)(chunk, used, shard, wanted, gradients);
    }
    gradients.push_back(x_gradient);
    return Recorded{-result.logprobs.sum(), gradients, [](const Tensors& saved, const Tensor& factor) {
                      for (const Tensor& gradient : saved) {
                        if (gradient.defined()) gradient.mul_(factor);
                      }
                      return saved;
                    }};
  });
  return result;
}

}  // namespace gloam::ops
