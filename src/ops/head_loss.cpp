#include "ops/head_loss.h"

#include "kernels/cpu/bfloat16_pairs.h"
#include "kernels/cpu/rowwise.h"
#include "ops/gpu/dense_matmul.h"
#include "ops/gpu/operands.h"
#include "ops/lora_matmul.h"
#include "ops/scatter.h"
#include "ops/views.h"

namespace gloam::ops {
namespace {

// And the largest logits.
std::pair<Tensor, Tensor> log_sum_exp(const Backend& backend, const Tensor& logits) {
  if (!backend.uses_cpu_kernel(logits)) return {logits.logsumexp(1), logits.amax(1)};
  const Tensor log_sums = at::empty({logits.size(0)}, logits.options());
  const Tensor peaks = at::empty_like(log_sums);
  kernels::log_sum_exp(matrix_view(logits), float_data(log_sums), float_data(peaks));
  return {log_sums, peaks};
}

void to_probabilities(const Backend& backend, const Tensor& logits, const Tensor& log_sums) {
  if (backend.uses_cpu_kernel(logits)) return kernels::exponentiate(matrix_view(logits), float_data(log_sums));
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

// Each row's weight in the loss, asked for a chunk at a time.
class RowWeights {
 public:
  RowWeights(const HeadTargets& targets, Tensor logprobs) : targets_(&targets), logprobs_(std::move(logprobs)) {}

  // For rows whose log-probabilities are known: see Chunk::factors.
  Tensor factors_for(Range rows) {
    const Tensor given = targets_->weigh ? targets_->weigh(rows_of(logprobs_, rows), rows) : Tensor();
    if (!given.defined() && targets_->temperature == 1) return {};
    if (!weights_.defined()) weights_ = at::ones_like(logprobs_);
    if (given.defined()) rows_of(weights_, rows).copy_(given);
    return rows_of(weights_, rows).unsqueeze(1) / targets_->temperature;
  }

  Tensor loss() const { return -(weights_.defined() ? weights_ * logprobs_ : logprobs_).sum(); }

 private:
  const HeadTargets* targets_;
  Tensor logprobs_;
  Tensor weights_;  // undefined while all are 1
};

Tensors scaled_in_place(const Tensors& gradients, const Tensor& factor) {
  for (const Tensor& gradient : gradients) {
    if (gradient.defined()) gradient.mul_(factor);
  }
  return gradients;
}

// Some rows, and where their results go.
struct Chunk {
  Tensor x;
  Tensor targets;
  Tensor logprobs;
  Tensor x_gradient;  // undefined if it is not wanted
  double temperature;

  // Once `logprobs` are known: [rows, 1], by which the logits' gradient is multiplied. It is undefined for ones.
  std::function<Tensor()> factors;

  Tensor log_sums;  // undefined without a z-loss
  double z_weight;
  Tensor hits;  // undefined if they are not wanted
};

// From this rank's largest logits and those of the targets, [rows, 1].
void find_hits(const Chunk& chunk, const Tensor& peaks, const Tensor& picked, const Columns& columns,
               const Group& group) {
  Tensor both = at::cat({peaks.view_as(picked), at::where(columns.held, picked, -INFINITY)}, 1);
  if (!group.alone()) both = group.all_gather(both.unsqueeze(0), Counts(group.size(), 1)).amax(0);
  chunk.hits.copy_(both.select(1, 1) >= both.select(1, 0));
}

// Under a z-loss, the logits' gradient is the probabilities times the first of these, less the second at the target.
std::pair<Tensor, Tensor> factors_with_z_loss(const Chunk& chunk, const Columns& columns) {
  const Tensor given = chunk.factors();
  const Tensor of_z_loss = chunk.log_sums.unsqueeze(1) * (2 * chunk.z_weight / chunk.temperature);
  const Tensor factors = given.defined() ? given : at::ones_like(of_z_loss);
  return {factors + of_z_loss, factors * columns.held};
}

void take_chunk(const Backend& backend, const Chunk& chunk, const Weight& weight, const VocabularyShard& shard,
                const Wanted& wanted, Tensors& gradients) {
  const LoraMatmul matmul(backend, {weight}, {{0, {0, weight.outer()}, {0, chunk.x.size(0)}, 0}});
  const Side inner = matmul.with_low_rank(chunk.x, Direction::kOutward);
  const Tensor logits = matmul.project(inner, Direction::kOutward, at::kFloat);
  if (chunk.temperature != 1) logits.div_(chunk.temperature);
  const Columns columns(chunk.targets, shard, logits.size(1));
  const Tensor picked = logits.gather(1, columns.index);
  const auto [own_log_sums, peaks] = log_sum_exp(backend, logits);
  const auto [log_sums, logprobs] = combine(own_log_sums, picked, columns, shard.group);
  if (chunk.hits.defined()) find_hits(chunk, peaks, picked, columns, shard.group);
  chunk.logprobs.copy_(logprobs);
  if (chunk.log_sums.defined()) chunk.log_sums.copy_(log_sums);
  if (std::ranges::count(wanted, true) == 0) return;

  to_probabilities(backend, logits, log_sums);
  if (chunk.log_sums.defined()) {
    const auto [of_all, of_target] = factors_with_z_loss(chunk, columns);
    logits.mul_(of_all).scatter_add_(1, columns.index, -of_target);
  } else {
    logits.scatter_add_(1, columns.index, -columns.held.to(at::kFloat));
    if (const Tensor factors = chunk.factors(); factors.defined()) logits.mul_(factors);
  }
  // The matmuls of a bfloat16 run are then twice as fast on some processors, whatever the type of the weight.
  const bool rounds = backend.uses_cpu_kernel(logits) && backend.type == at::kBFloat16 && kernels::multiplies_pairs();
  const Side outer = matmul.with_low_rank(rounds ? logits.to(at::kBFloat16) : logits, Direction::kInward);
  matmul.add_gradients(inner, outer, wanted, gradients);
  if (wanted.back()) {
    chunk.x_gradient.copy_(matmul.project(outer, Direction::kInward, chunk.x.scalar_type()));
  }
}

// The same in few passes over the logits, whose gradient is rounded to bfloat16 as it is written.
void take_chunk_on_gpu(const Backend& backend, const Chunk& chunk, const Weight& weight, const VocabularyShard& shard,
                       const Wanted& wanted, Tensors& gradients) {
  const DenseMatmul matmul(backend, {weight}, {{0, weight.outer()}});
  const DenseMatmul::Side inner = matmul.with_low_rank({chunk.x}, Direction::kOutward);
  Tensor logits = matmul.project(inner, Direction::kOutward, at::kFloat).front();
  if (chunk.temperature != 1) logits.div_(chunk.temperature);
  const Columns columns(chunk.targets, shard, logits.size(1));
  const Tensor picked = logits.gather(1, columns.index);
  if (chunk.hits.defined()) find_hits(chunk, logits.amax(1), picked, columns, shard.group);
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
  if (chunk.log_sums.defined()) chunk.log_sums.copy_((picked - picked_logprobs).squeeze(1));
  if (std::ranges::count(wanted, true) == 0) return;

  Tensor to_logits = at::empty(logits.sizes(), logits.options().dtype(at::kBFloat16));
  at::exp_out(to_logits, std::exchange(logits, {}));
  if (chunk.log_sums.defined()) {
    const auto [of_all, of_target] = factors_with_z_loss(chunk, columns);
    scatter_distinct(to_logits.mul_(of_all), 1, columns.index,
                     (picked_logprobs.exp() * of_all - of_target).to(at::kBFloat16));
  } else {
    scatter_distinct(to_logits, 1, columns.index,
                     (picked_logprobs.exp() - columns.held.to(at::kFloat)).to(at::kBFloat16));
    if (const Tensor factors = chunk.factors(); factors.defined()) to_logits.mul_(factors);
  }
  const DenseMatmul::Side outer = matmul.with_low_rank({to_logits}, Direction::kInward);
  matmul.add_gradients(inner, outer, wanted, gradients);
  if (wanted.back()) chunk.x_gradient.copy_(matmul.project(outer, Direction::kInward, chunk.x.scalar_type()).front());
}

}  // namespace

HeadLoss head_loss(const Backend& backend, const Tensor& x, const Weight& weight, const HeadTargets& targets,
                   const VocabularyShard& shard, std::optional<int64_t> most_logits) {
  const int64_t rows = x.size(0);
  require(targets.ids.sizes().equals({rows}), "head_loss: ", rows, " rows, but targets of shape ", targets.ids.sizes());
  // Shards differ in size, and the ranks must cut the rows alike.
  const auto widest = shard.group.all_reduce(index_tensor({weight.outer()}), Reduction::kMax).item<int64_t>();
  const int64_t chunks =
      std::min(rows, ceil_div(rows * widest, most_logits.value_or(most_logits_at_once(widest, !x.is_cpu()))));

  HeadLoss result{at::empty({rows}, float32_like(x)), {}};
  if (targets.wants_hits) result.hits = at::empty_like(result.logprobs);
  const Tensor log_sums = targets.z_weight > 0 ? at::empty_like(result.logprobs) : Tensor();
  result.loss = differentiable({weight.base.values, weight.a, weight.b, x}, [&](const Wanted& wanted) {
    const Tensor x_gradient = wanted.back() ? at::empty(x.sizes(), x.options()) : Tensor();
    Tensors gradients(wanted.size() - 1);
    const bool on_gpu = backend.uses_gpu_kernel(x);
    RowWeights weights(targets, result.logprobs);
    Weight used = weight;
    if (on_gpu) used.base = to_bfloat16(weight.base);  // once for all chunks
    for (int64_t index = 0; index < chunks; ++index) {
      const Range own = share(rows, chunks, index);
      const auto part = [own](const Tensor& all) { return all.defined() ? rows_of(all, own) : all; };
      const auto factors = [&] { return weights.factors_for(own); };
      const Chunk chunk{part(x), part(targets.ids), part(result.logprobs), part(x_gradient), targets.temperature,
                        factors, part(log_sums),    targets.z_weight,      part(result.hits)};
      (on_gpu ? take_chunk_on_gpu : take_chunk)(backend, chunk, used, shard, wanted, gradients);
    }
    gradients.push_back(x_gradient);
    if (!log_sums.defined()) return Recorded{weights.loss(), gradients, scaled_in_place};
    result.z_loss = log_sums.square().sum();
    return Recorded{weights.loss() + targets.z_weight * result.z_loss, gradients, scaled_in_place};
  });
  return result;
}

}  // namespace gloam::ops
