#include "ops/gpu/select_keys.h"

#include <cmath>

#include "base/text.h"
#include "device/gpu.h"
#include "kernels/cuda/indexer/problems.h"
#include "ops/backend.h"
#include "ops/gpu/proof.h"
#include "ops/gpu/views.h"

namespace gloam::ops {
namespace {

namespace cuda = kernels::cuda;

// On bfloat16 inputs, kernel and reference differ only in how they sum in float32.
constexpr double kMostRegret = 1e-3;

struct Batch {
  Range groups;
  int64_t stride = 0;  // of its scores, or 0 if all of its queries take all that they see
};

std::vector<Batch> batches_of(const Runs& groups, int64_t slots, int64_t most_scores_of_a_row) {
  constexpr int64_t kMultiple = cuda::ScoredGroups::kStrideMultiple;
  std::vector<Batch> batches;
  for (int64_t index = 0; index < std::ssize(groups); ++index) {
    const int64_t reach = groups[index].reach();
    const int64_t stride = reach > slots ? (reach + kMultiple - 1) / kMultiple * kMultiple : 0;
    if (batches.empty() ||
        (batches.back().groups.size() + 1) * std::max(batches.back().stride, stride) > most_scores_of_a_row) {
      batches.push_back({{index, index}});
    }
    ++batches.back().groups.end;
    batches.back().stride = std::max(batches.back().stride, stride);
  }
  return batches;
}

// [groups, 4], int32: a cuda::QueryGroup in each row
Tensor table_of(const Runs& groups, at::Device device) {
  static_assert(sizeof(cuda::QueryGroup) == 4 * sizeof(int32_t));
  Shape fields;
  fields.reserve(4 * groups.size());
  for (const Run& group : groups) {
    fields.insert(fields.end(), {group.rows.begin, group.rows.size(), group.first_key, group.reach()});
  }
  return index_tensor(fields, device, at::kInt);
}

Tensor launch_kernels(cuda::IndexerScores problem, const IndexerInputs& inputs, const Runs& runs, int64_t slots,
                      int64_t most_scores) {
  const Tensor queries = aligned_rows(inputs.queries.to(at::kBFloat16).contiguous());
  const Tensor weights = inputs.weights.contiguous();
  const Tensor keys = aligned_rows(inputs.keys.to(at::kBFloat16).contiguous());
  problem.queries = device_data<const cuda::BFloat16>(queries);
  problem.weights = weights.const_data_ptr<float>();
  problem.keys = device_data<const cuda::BFloat16>(keys);

  const int group_size = cuda::IndexerScores::group_size_for(problem.heads);
  const Runs groups = blocks_of(runs, group_size);
  const Tensor table = table_of(groups, queries.device());
  const std::vector<Batch> batches = batches_of(groups, slots, most_scores / group_size);
  int64_t largest = 0;
  for (const Batch& batch : batches) largest = std::max(largest, batch.groups.size() * group_size * batch.stride);
  const Tensor scores = at::empty({largest}, weights.options());
  const Tensor selection = at::empty({queries.size(0), slots}, table.options());
  for (const Batch& batch : batches) {
    problem.batch = {.groups = device_data<const cuda::QueryGroup>(table) + batch.groups.begin,
                     .count = batch.groups.size(),
                     .group_size = group_size,
                     .slots = static_cast<int>(slots),
                     .scores = {scores.data_ptr<float>(), batch.stride}};
    gpu()->launch(problem);
    gpu()->launch(cuda::IndexerTopK{problem.batch, selection.data_ptr<int32_t>()});
  }
  return selection;
}

// On queries that begin to choose, and on some that take less than half of what they see.
double regret_on_noise(const cuda::IndexerScores& problem, int64_t slots) {
  const Runs runs{{.rows = {0, 6}, .position = std::max<int64_t>(slots - 3, 0), .first_key = 0},
                  {.rows = {6, 13}, .position = 2 * slots + 100, .first_key = 5}};
  const IndexerInputs inputs{proof_noise({13, problem.heads, problem.width}, at::kBFloat16, 0),
                             proof_noise({13, problem.heads}, at::kFloat, 1),
                             proof_noise({5 + runs.back().reach(), problem.width}, at::kBFloat16, 2)};
  const Tensor selection = launch_kernels(problem, inputs, runs, slots, kScoresAtOnce);
  const Tensor unused_last = selection.masked_fill(selection < 0, inputs.keys.size(0));
  if (!unused_last.equal(std::get<0>(unused_last.sort(1)))) return INFINITY;
  return selection_regret(inputs, {runs, selection});
}

}  // namespace

Tensor select_keys_on_gpu(const IndexerInputs& inputs, const Runs& runs, int64_t slots, int64_t most_scores) {
  const cuda::IndexerScores problem{.heads = static_cast<int>(inputs.queries.size(1)),
                                    .width = static_cast<int>(inputs.queries.size(2))};
  const std::string what = concat("the indexer with ", counted(problem.heads, "head"), " of ", problem.width);
  if (!gpu()->solves(problem)) {
    warn_of_reference(what);
    return {};
  }
  const auto regret = [&] { return regret_on_noise(problem, slots); };
  if (!prove_once(concat(what, " and top-", slots), regret, kMostRegret)) return {};
  return launch_kernels(problem, inputs, runs, slots, most_scores);
}

}  // namespace gloam::ops
