#include "ops/top_k.h"

#include <limits>

#include "base/error.h"
#include "kernels/cpu/attention/indexer.h"
#include "ops/gpu/select_keys.h"
#include "ops/reference/attention.h"
#include "ops/views.h"

namespace gloam::ops {
namespace {

constexpr int64_t kBlockQueries = 32;
constexpr double kInfinity = std::numeric_limits<double>::infinity();

// [block, block.reach()], with -inf for keys that a query does not see
Tensor block_scores(const IndexerInputs& inputs, const Run& block) {
  const Tensor queries = rows_of(inputs.queries, block.rows).to(at::kFloat);
  const Tensor keys = inputs.keys.narrow(0, block.first_key, block.reach()).to(at::kFloat);
  const Tensor scores = (queries.matmul(keys.t()).relu_() * rows_of(inputs.weights, block.rows).unsqueeze(2)).sum(1);
  return scores.masked_fill_(attended_keys(block, {}, scores.device()).logical_not(), -kInfinity);
}

void select_keys_reference(const IndexerInputs& inputs, const Runs& runs, const Tensor& selection) {
  selection.fill_(-1);
  for (const Run& block : blocks_of(runs, kBlockQueries)) {
    const Tensor best = top_k(block_scores(inputs, block), std::min(selection.size(1), block.reach()));
    const Tensor own_positions = at::arange(block.position, block.reach(), best.options()).unsqueeze(1);
    rows_of(selection, block.rows).narrow(1, 0, best.size(1)).copy_(best.masked_fill(best > own_positions, -1));
  }
}

}  // namespace

// ATen's topk promises no order among ties, and its stable sort does.
Tensor top_k(const Tensor& scores, int64_t k) {
  const Tensor order = scores.argsort(/*stable=*/true, /*dim=*/-1, /*descending=*/true);
  return std::get<0>(order.narrow(-1, 0, k).sort(-1));
}

double regret(const Tensor& scores, const Tensor& chosen) {
  if (scores.numel() == 0) return 0;
  const Tensor offered = scores > -kInfinity;
  const Tensor rms = (at::where(offered, scores, 0.0).square().sum(-1) / offered.sum(-1)).sqrt();
  const Tensor excess = scores.masked_fill(chosen, -kInfinity).amax(-1) - at::where(chosen, scores, kInfinity).amin(-1);
  return at::where(excess > 0, excess / rms, 0.0).max().item<double>();
}

Tensor select_keys(const Backend& backend, const IndexerInputs& inputs, const Runs& runs, int64_t slots) {
  const auto& [queries, weights, keys] = inputs;
  require(queries.dim() == 3 && keys.dim() == 2 && queries.size(2) == keys.size(1) &&
              weights.sizes() == queries.sizes().slice(0, 2) && weights.scalar_type() == at::kFloat && slots > 0,
          "select_keys: queries ", queries.sizes(), ", float32 weights ", weights.sizes(), ", keys ", keys.sizes(),
          " and ", slots, " slots do not fit");
  check_runs("select_keys", runs, queries.size(0), keys.size(0));
  const at::NoGradGuard no_gradient;
  if (backend.uses_gpu_kernel(queries)) {
    if (Tensor selection = select_keys_on_gpu(inputs, runs, slots); selection.defined()) return selection;
  }
  const Tensor selection = at::empty({queries.size(0), slots}, queries.options().dtype(at::kInt));
  if (backend.uses_cpu_kernel(queries)) {
    const IndexerInputs dense{with_contiguous_rows(queries), with_contiguous_rows(weights), with_contiguous_rows(keys)};
    kernels::select_keys({.queries = heads_view(dense.queries),
                          .weights = matrix_view(dense.weights),
                          .keys = matrix_view(dense.keys),
                          .runs = runs,
                          .slots = slots,
                          .selection = selection.data_ptr<int32_t>()});
  } else {
    select_keys_reference(inputs, runs, selection);
  }
  return selection;
}

double selection_regret(const IndexerInputs& inputs, const Visibility& visibility) {
  const at::NoGradGuard no_gradient;
  const Tensor& selection = visibility.selection;
  double worst = 0;
  for (const Run& block : blocks_of(visibility.runs, kBlockQueries)) {
    const Tensor seen = at::arange(block.position + 1, block.reach() + 1, selection.options().dtype(at::kLong));
    if ((rows_of(selection, block.rows) >= seen.unsqueeze(1)).any().item<bool>()) return kInfinity;
    const Tensor chosen = attended_keys(block, selection, selection.device());
    if (!chosen.sum(1).equal(seen.clamp_max(selection.size(1)))) return kInfinity;
    worst = std::max(worst, regret(block_scores(inputs, block), chosen));
  }
  return worst;
}

}  // namespace gloam::ops
