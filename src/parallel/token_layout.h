// Which sample and position each row of a packed micro-batch has, and how rows move between the ranks that share it.
//
// Three sets of rows appear, each inside the last:
//   the *micro-batch*  all its samples, one after another. Keys are in this order.
//   the *rows*         this context-parallel rank's runs of those. Tensor-parallel ranks all see them inside a block.
//   the *own* rows     this tensor-parallel rank's even share of the rows.
// Between blocks a rank keeps its *resident* rows: its own under sequence parallel, and otherwise all the rows.
#pragma once

#include <span>

#include "kernels/visibility.h"
#include "parallel/mesh.h"

namespace gloam {

// The runs of one context-parallel rank. A sample is cut into two pieces for each rank, and a rank takes the k-th from
// the front and the k-th from the back, which evens out causal work. One that is small beside a rank's share of the
// micro-batch goes whole to the rank with the least work, since every cut costs a recurrent layer a state.
std::vector<kernels::Run> cut_for_context(std::span<const int64_t> lengths, int64_t ranks, int64_t rank);

// For each row of the runs, its row in the micro-batch, or its position in its sample.
std::vector<int64_t> rows_in_micro_batch(std::span<const kernels::Run> runs);
std::vector<int64_t> positions_of(std::span<const kernels::Run> runs);

// The parts of the runs that lie in `rows`, with rows counted from there.
std::vector<kernels::Run> runs_within(std::span<const kernels::Run> runs, Range rows);

// A run that another one continues.
struct Cut {
  int64_t rank;   // the context-parallel rank that holds it
  int64_t index;  // among that rank's runs
  kernels::Run run;
};

class TokenLayout {
 public:
  TokenLayout(std::span<const int64_t> lengths, const Mesh& mesh);

  // In generation, where each context-parallel rank has sequences of its own.
  TokenLayout(std::vector<kernels::Run> runs, const Mesh& mesh);

  const std::vector<kernels::Run>& runs() const { return runs_; }
  int64_t rows() const { return runs_.empty() ? 0 : runs_.back().rows.end; }
  Range own_rows() const { return mesh_->tensor.share(rows()); }
  Range resident_rows() const { return mesh_->settings.sequence_parallel ? own_rows() : Range{0, rows()}; }
  int64_t longest_sample() const { return longest_sample_; }

  // Those of all context-parallel ranks, in the order of the ranks.
  const std::vector<Cut>& cuts() const { return cuts_; }
  const Group& context() const { return mesh_->context; }

  // Resident rows to all rows, on entering a block whose heads or channels are split.
  Tensor to_tensor_parallel(const Tensor& resident) const;
  // Each rank's partial sums for all rows, to the resident rows of the sum.
  Tensor from_tensor_parallel(const Tensor& partial) const;

  // For work that is split by token.
  Tensor resident_to_own(const Tensor& resident) const;
  Tensor own_to_resident(const Tensor& own) const;
  Tensor own_to_rows(const Tensor& own) const;

  // From counts of each rank's own rows to those of the micro-batch.
  Tensor sum_over_ranks(const Tensor& counts) const {
    return mesh_->context.all_reduce(mesh_->tensor.all_reduce(counts));
  }

  // The rows of all context-parallel ranks, in the order of the micro-batch.
  Tensor rows_to_micro_batch(const Tensor& x) const;

 private:
  Counts tensor_counts() const { return even_counts(rows(), mesh_->tensor.size()); }

  const Mesh* mesh_;
  std::vector<kernels::Run> runs_;
  int64_t longest_sample_ = 0;
  std::vector<Cut> cuts_;
  Counts context_counts_;
  Tensor gathered_row_of_;  // [micro-batch]: where each row lands when all context-parallel ranks' rows are gathered
};

}  // namespace gloam
