#include "parallel/token_layout.h"

#include <numeric>
#include <set>

#include "device/gpu.h"
#include "parallel/collectives.h"

namespace gloam {

using kernels::Run;

std::vector<Run> cut_for_context(std::span<const int64_t> lengths, int64_t ranks, int64_t rank) {
  constexpr int64_t kWholeSamplesPerShare = 8;
  const int64_t longest_whole = std::reduce(lengths.begin(), lengths.end()) / (ranks * kWholeSamplesPerShare);
  std::vector<Run> runs;
  int64_t first_key = 0;
  const auto take = [&](Range positions) {
    if (positions.empty()) return;
    const int64_t row = runs.empty() ? 0 : runs.back().rows.end;
    if (runs.empty() || runs.back().first_key != first_key || runs.back().reach() != positions.begin) {
      runs.push_back({{row, row}, positions.begin, first_key});
    }
    runs.back().rows.end += positions.size();
  };
  std::vector<int64_t> whole_tokens(ranks);
  int64_t turn = rank;  // moves on with every sample, or the longer pieces would always go to the same ranks
  for (const int64_t length : lengths) {
    if (length <= longest_whole) {
      const auto least = std::ranges::min_element(whole_tokens);
      *least += length;
      if (least - whole_tokens.begin() == rank) take({0, length});
    } else {
      take(share(length, 2 * ranks, turn));
      take(share(length, 2 * ranks, 2 * ranks - 1 - turn));
      turn = (turn + 1) % ranks;
    }
    first_key += length;
  }
  return runs;
}

std::vector<int64_t> rows_in_micro_batch(std::span<const Run> runs) {
  std::vector<int64_t> rows = positions_of(runs);
  for (const Run& run : runs) {
    for (int64_t row = run.rows.begin; row < run.rows.end; ++row) rows[row] += run.first_key;
  }
  return rows;
}

std::vector<int64_t> positions_of(std::span<const Run> runs) {
  std::vector<int64_t> positions;
  for (const Run& run : runs) {
    for (int64_t position = run.position; position < run.reach(); ++position) positions.push_back(position);
  }
  return positions;
}

std::vector<Run> runs_within(std::span<const Run> runs, Range rows) {
  std::vector<Run> parts;
  for (const Run& run : runs) {
    Run part = run.part(run.rows.overlap(rows));
    part.rows = part.rows.shifted(-rows.begin);
    if (!part.rows.empty()) parts.push_back(part);
  }
  return parts;
}

TokenLayout::TokenLayout(std::span<const int64_t> lengths, const Mesh& mesh)
    : mesh_(&mesh),
      runs_(cut_for_context(lengths, mesh.context.size(), mesh.context.rank())),
      longest_sample_(lengths.empty() ? 0 : std::ranges::max(lengths)) {
  if (mesh.context.alone()) return;
  std::set<int64_t> sample_ends;
  std::partial_sum(lengths.begin(), lengths.end(), std::inserter(sample_ends, sample_ends.end()));
  Tensors parts;
  for (int64_t rank = 0; rank < mesh.context.size(); ++rank) {
    const std::vector<Run> runs = cut_for_context(lengths, mesh.context.size(), rank);
    for (int64_t index = 0; index < std::ssize(runs); ++index) {
      if (!sample_ends.contains(runs[index].first_key + runs[index].reach())) {
        cuts_.push_back({rank, index, runs[index]});
      }
    }
    parts.push_back(index_tensor(rows_in_micro_batch(runs)));
    context_counts_.push_back(parts.back().size(0));
  }
  gathered_row_of_ = upload(at::cat(parts).argsort(), compute_device());
}

TokenLayout::TokenLayout(std::vector<Run> runs, const Mesh& mesh) : mesh_(&mesh), runs_(std::move(runs)) {
  for (const Run& run : runs_) longest_sample_ = std::max(longest_sample_, run.reach());
}

Tensor TokenLayout::to_tensor_parallel(const Tensor& resident) const {
  return mesh_->settings.sequence_parallel ? own_to_rows(resident) : resident;
}

Tensor TokenLayout::from_tensor_parallel(const Tensor& partial) const {
  return mesh_->settings.sequence_parallel ? collectives::reduce_scatter(partial, mesh_->tensor, tensor_counts())
                                           : collectives::all_reduce(partial, mesh_->tensor);
}

Tensor TokenLayout::resident_to_own(const Tensor& resident) const {
  return mesh_->settings.sequence_parallel || mesh_->tensor.alone() ? resident : rows_of(resident, own_rows());
}

Tensor TokenLayout::own_to_resident(const Tensor& own) const {
  return mesh_->settings.sequence_parallel ? own : own_to_rows(own);
}

Tensor TokenLayout::own_to_rows(const Tensor& own) const {
  return collectives::all_gather(own, mesh_->tensor, tensor_counts());
}

Tensor TokenLayout::rows_to_micro_batch(const Tensor& x) const {
  if (mesh_->context.alone()) return x;
  return collectives::all_gather(x, mesh_->context, context_counts_).index_select(0, gathered_row_of_);
}

}  // namespace gloam
