#include "ops/indexer_loss.h"

#include <limits>

#include "base/error.h"
#include "ops/gpu/indexer_loss.h"
#include "parallel/differentiable.h"

namespace gloam::ops {
namespace {

constexpr float kLowest = std::numeric_limits<float>::lowest();

// Gathering a key for one query costs about as much as scoring it for this many.
constexpr int64_t kGatherCost = 4;

// The keys that a block of queries looks at.
struct Columns {
  Tensor positions;  // [columns] if the queries share them, and otherwise [queries, columns], with -1 in unused slots
  Tensor hidden;     // [queries, columns], boolean

  // keys: a sample's, from its first. Returns [columns, width] or [queries, columns, width]. Unlike that of
  // index_select, an embedding's backward pass adds in a fixed order on a GPU too.
  Tensor take(const Tensor& keys) const {
    return positions.dim() == 1 ? keys.narrow(0, 0, positions.size(0)) : at::embedding(keys, positions.clamp_min(0));
  }
};

// own: [queries, 1], the queries' positions
Columns causal_columns(const Tensor& own, int64_t reach) {
  const Tensor positions = at::arange(reach, own.options());
  return {positions, positions > own};
}

Columns selected_columns(const Tensor& selection, int64_t reach, bool gather) {
  const Tensor positions = selection.to(at::kLong);
  if (gather) return {positions, positions < 0};
  // Unused slots mark a spare first column.
  const Tensor hidden = at::ones({positions.size(0), reach + 1}, positions.options().dtype(at::kBool));
  return {at::arange(reach, positions.options()), hidden.scatter_(1, positions + 1, false).narrow(1, 1, reach)};
}

// A selection lists whole pools and then the tail, so its pools start at the same strides as a sample's do.
Columns whole_pools(const Columns& tokens, const Tensor& own, int64_t size) {
  if (size == 1) return tokens;
  const int64_t end = tokens.hidden.size(1) / size * size;
  const Tensor pools = tokens.positions.slice(-1, 0, end, size).floor_divide(size);
  const Tensor is_tail = pools >= (own + 1).floor_divide(size);
  return {pools.dim() == 1 ? pools : pools.masked_fill(is_tail, -1), tokens.hidden.slice(1, 0, end, size) | is_tail};
}

// [queries, pools]: the teacher's attention, averaged over heads and summed within each pool that is on offer.
Tensor attention_mass(const Tensor& queries, const Tensor& keys, double scale, const Columns& tokens,
                      const Columns& pools, int64_t pool_size) {
  const Tensor logits = (queries.to(at::kFloat) * scale).matmul(tokens.take(keys).to(at::kFloat).mT());
  const Tensor weights = logits.masked_fill_(tokens.hidden.unsqueeze(1), kLowest).softmax(2).mean(1);
  const int64_t count = pools.hidden.size(1);
  return weights.narrow(1, 0, count * pool_size).unflatten(1, {count, pool_size}).sum(2).masked_fill_(pools.hidden, 0);
}

// [queries, pools]
Tensor student_scores(const Tensor& queries, const Tensor& weights, const Tensor& keys, const Columns& pools) {
  const Tensor votes = queries.matmul(pools.take(keys).mT()).relu();
  return weights.unsqueeze(1).bmm(votes).squeeze(1).masked_fill(pools.hidden, kLowest);
}

Tensor sample_keys(const Tensor& keys, const Run& run) { return keys.narrow(0, run.first_key, run.reach()); }

void check(const char* operation, const Student& student, const Teacher& teacher) {
  const auto& [queries, weights, keys] = student.inputs;
  require(queries.dim() == 3 && teacher.queries.dim() == 3 && teacher.queries.size(0) == queries.size(0) &&
              weights.sizes() == queries.sizes().slice(0, 2) &&
              keys.sizes().equals({teacher.keys.size(0), queries.size(2)}) &&
              teacher.keys.size(1) == teacher.queries.size(2),
          operation, ": the indexer's queries ", queries.sizes(), ", weights ", weights.sizes(), " and keys ",
          keys.sizes(), " do not fit the attention's queries ", teacher.queries.sizes(), " and keys ",
          teacher.keys.sizes());
}

int64_t most_heads(const Student& student, const Teacher& teacher) {
  return std::max(student.inputs.queries.size(1), teacher.queries.size(1));
}

std::vector<LossBlock> plan_blocks(const Student& student, const Teacher& teacher, const Visibility& visibility,
                                   int64_t most_scores) {
  const int64_t slots = visibility.selection.defined() ? visibility.selection.size(1) : 0;
  const int64_t heads = most_heads(student, teacher);
  std::vector<LossBlock> blocks;
  for (const Run& run : visibility.runs) {
    for (int64_t end = run.rows.end; end > run.rows.begin;) {
      const int64_t reach = run.position_of(end);
      const bool gathers = slots > 0 && reach > kGatherCost * slots;
      const int64_t cost = gathers ? slots * std::max(heads, teacher.keys.size(1)) : reach * heads;
      const int64_t begin = std::max(run.rows.begin, end - std::max<int64_t>(most_scores / cost, 1));
      if (reach >= student.pool_size) blocks.push_back({run.part({begin, end}), gathers});
      end = begin;
    }
  }
  return blocks;
}

// `slices` are the block's parts of the student's queries, weights and keys.
Tensor block_loss(const LossBlock& block, const Tensors& slices, int64_t pool_size, const Teacher& teacher,
                  const Tensor& selection) {
  const Run& run = block.run;
  const Tensor own = at::arange(run.position, run.reach(), slices[0].options().dtype(at::kLong)).unsqueeze(1);
  const Columns tokens = selection.defined()
                             ? selected_columns(rows_of(selection, run.rows), run.reach(), block.gathers)
                             : causal_columns(own, run.reach());
  const Columns pools = whole_pools(tokens, own, pool_size);
  const Tensor mass = attention_mass(rows_of(teacher.queries, run.rows).detach(),
                                     sample_keys(teacher.keys, run).detach(), teacher.scale, tokens, pools, pool_size);
  const Tensor p = mass / mass.sum(1, /*keepdim=*/true).clamp_min(std::numeric_limits<float>::min());
  const Tensor log_q = student_scores(slices[0], slices[1], slices[2], pools).log_softmax(1);
  return (at::xlogy(p, p) - p * log_q.masked_fill(pools.hidden, 0)).sum();
}

// As indexer_loss_on_gpu, but that the gradients are left out unless asked for.
Tensors sum_blocks(const Student& student, const Teacher& teacher, const Tensor& selection,
                   const std::vector<LossBlock>& blocks, bool differentiate) {
  const Tensors inputs{student.inputs.queries, student.inputs.weights, student.inputs.keys};
  const Tensor sum = at::zeros({}, float32_like(inputs[0]));
  Tensors results;
  if (differentiate) results = {at::zeros_like(inputs[0]), at::zeros_like(inputs[1]), at::zeros_like(inputs[2])};
  for (const LossBlock& block : blocks) {
    const auto parts_of = [&run = block.run](const Tensors& whole) {
      return Tensors{rows_of(whole[0], run.rows), rows_of(whole[1], run.rows), sample_keys(whole[2], run)};
    };
    Tensors slices = parts_of(inputs);
    for (Tensor& slice : slices) slice = slice.detach().requires_grad_(differentiate);
    const at::AutoGradMode recording(differentiate);
    const Tensor loss = block_loss(block, slices, student.pool_size, teacher, selection);
    sum.add_(loss.detach());
    if (differentiate) at::_foreach_add_(parts_of(results), gradients_of(loss, at::ones_like(loss), slices));
  }
  results.push_back(sum);
  return results;
}

}  // namespace

Tensor indexer_loss(const Backend& backend, const Student& student, const Teacher& teacher,
                    const Visibility& visibility, int64_t most_scores) {
  check("indexer_loss", student, teacher);
  const std::vector<LossBlock> blocks = plan_blocks(student, teacher, visibility, most_scores);
  const bool on_gpu = backend.uses_gpu_kernel(student.inputs.queries) && has_indexer_loss_kernel(student, teacher);
  return differentiable(
      {student.inputs.queries, student.inputs.weights, student.inputs.keys}, [&](const Wanted& wanted) {
        Tensors gradients =
            on_gpu ? indexer_loss_on_gpu(student, teacher, visibility.selection, blocks)
                   : sum_blocks(student, teacher, visibility.selection, blocks, std::ranges::count(wanted, true) > 0);
        const Tensor sum = gradients.back();
        gradients.pop_back();
        return Recorded{sum, gradients, [](const Tensors& saved, const Tensor& factor) {
                          for (const Tensor& gradient : saved) gradient.mul_(factor);
                          return saved;
                        }};
      });
}

Tensor attention_recall(const Student& student, const Teacher& teacher, const Runs& runs, int64_t most_scores) {
  check("attention_recall", student, teacher);
  const at::NoGradGuard no_gradient;
  const auto& [queries, weights, keys] = student.inputs;
  const int64_t first_choice = (student.slots + 1) * student.pool_size - 1;
  const Tensor totals = at::zeros({2}, float32_like(queries));
  for (const Run& run : runs) {
    const int64_t first = first_choice + round_up(std::max<int64_t>(run.position - first_choice, 0), kRecallStride);
    const int64_t at_once = std::max<int64_t>(most_scores / (run.reach() * most_heads(student, teacher)), 1);
    for (const Range positions : pieces({first, run.reach()}, at_once * kRecallStride)) {
      const Range rows = positions.shifted(run.rows.begin - run.position);
      const auto probes = [&](const Tensor& x) { return x.slice(0, rows.begin, rows.end, kRecallStride); };
      const Tensor own =
          at::arange(positions.begin, positions.end, kRecallStride, queries.options().dtype(at::kLong)).unsqueeze(1);
      const Columns tokens = causal_columns(own, positions.end);
      const Columns pools = whole_pools(tokens, own, student.pool_size);
      const Tensor mass = attention_mass(probes(teacher.queries), sample_keys(teacher.keys, run), teacher.scale, tokens,
                                         pools, student.pool_size);
      const Tensor scores = student_scores(probes(queries), probes(weights), sample_keys(keys, run), pools);
      const Tensor missed = mass.scatter(1, top_k(scores, student.slots), 0).sum(1);  // the tail is never missed
      totals[0].add_((1 - missed).sum());
      totals[1].add_(own.size(0));
    }
  }
  return totals;
}

}  // namespace gloam::ops
