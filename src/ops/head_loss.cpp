#include "ops/head_loss.h"

#include "kernels/cpu/rowwise.h"
#include "ops/adapted_product.h"
#include "ops/backend.h"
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

// Returns log p(target) for each row. With `differentiate`, the logits become the gradient of its negation.
Tensor score_chunk(const Tensor& logits, const Tensor& targets, const VocabularyShard& shard, bool differentiate) {
  const Tensor ids = (targets - shard.first_id).unsqueeze(1);
  const Tensor columns = ids.clamp(0, logits.size(1) - 1);
  const Tensor held = ids == columns;
  const Tensor own = at::stack({log_sum_exp(logits), at::where(held, logits.gather(1, columns), 0.0).squeeze(1)});
  const Tensor all = shard.group.all_gather(own.unsqueeze(0), Counts(shard.group.size(), 1));  // [ranks, 2, rows]
  const Tensor log_sums = all.select(1, 0).logsumexp(0);
  if (differentiate) {
    to_probabilities(logits, log_sums);
    logits.scatter_add_(1, columns, -held.to(at::kFloat));
  }
  return all.select(1, 1).sum(0) - log_sums;
}

}  // namespace

HeadLoss head_loss(const Tensor& x, const Weight& weight, const Tensor& targets, const VocabularyShard& shard,
                   int64_t most_logits) {
  const int64_t rows = x.size(0);
  require(targets.sizes().equals({rows}), "head_loss: ", rows, " rows, but targets of shape ", targets.sizes());
  // Shards differ in size, and the ranks must cut the rows alike.
  const auto widest = shard.group.all_reduce(index_tensor({weight.outer()}), Reduction::kMax).item<int64_t>();
  const int64_t chunks = std::min(rows, ceil_div(rows * widest, most_logits));

  HeadLoss result{at::empty({rows}, float32_like(x)), {}};
  result.loss = differentiable({weight.base.values, weight.a, weight.b, x}, [&](const Wanted& wanted) {
    const bool differentiate = std::ranges::count(wanted, true) > 0;
    const Tensor x_gradient = wanted.back() ? at::empty(x.sizes(), x.options()) : Tensor();
    Tensors gradients(wanted.size() - 1);
    for (int64_t index = 0; index < chunks; ++index) {
      const Range chunk = share(rows, chunks, index);
      const AdaptedProduct product({weight}, {{0, {0, weight.outer()}, {0, chunk.size()}, 0}});
      const Side inner = product.enter(rows_of(x, chunk).unsqueeze(1), Direction::kOutward);
      const Tensor logits = product.cross(inner, Direction::kOutward, at::kFloat);
      rows_of(result.logprobs, chunk)
          .copy_(score_chunk(logits.squeeze(1), rows_of(targets, chunk), shard, differentiate));
      if (!differentiate) continue;
      const Side outer = product.enter(logits, Direction::kInward);
      product.add_gradients(inner, outer, wanted, gradients);
      if (!wanted.back()) continue;
      rows_of(x_gradient, chunk).copy_(product.cross(outer, Direction::kInward, x.scalar_type()).squeeze(1));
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
