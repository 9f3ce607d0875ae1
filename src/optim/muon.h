// Muon: Nesterov momentum, then each matrix of the update is brought close to the nearest orthogonal one.
//
// That needs whole matrices, and a rank has only shards. So each tensor is given to one of the ranks that hold it: the
// shards travel there, and each rank gets its part of the result back. No matrix is orthogonalised twice.
#pragma once

#include <functional>

#include "model/parameter.h"
#include "ops/backend.h"
#include "parallel/mesh.h"

namespace gloam {

// [matrices, rows, columns] to the same: five Newton-Schulz steps, scaled so that an update's RMS is about AdamW's.
// Where a GPU's kernels run, the steps are in bfloat16.
Tensor orthogonalise(const ops::Backend& backend, const Tensor& matrices);

class Muon {
 public:
  // With `split`, a tensor that has `head_matrices` is orthogonalised as those. Every rank must construct it.
  Muon(const std::vector<Parameter*>& parameters, bool split, double momentum, const Mesh& mesh);

  // Updates the shards and their momenta. Every gradient is multiplied by `clip` first.
  void step(const ops::Backend& backend, const std::function<Tensor(const Parameter&)>& momentum_of, double rate,
            double decay, double clip) const;

 private:
  // A tensor, or some members of a stack. Boxes count from its first row.
  struct Task {
    const Parameter* parameter;
    Shape shape;
    Range own_rows;             // of this rank's shard of the parameter
    int64_t worker = 0;         // the rank that orthogonalises it
    std::vector<Box> shards{};  // of each rank

    // Where replicas update the same rows, all of them need the result, and one of them sends its input.
    std::vector<bool> sends{};
  };

  // Tensors that travel together, between the ranks that hold them all.
  struct Round {
    const Group* ranks;
    std::vector<Task> tasks;
  };

  static void add_tasks(const Parameter& parameter, int64_t ranks, std::vector<Task>& tasks);
  void add_rounds(std::vector<const Parameter*> parameters, const Group& ranks);

  // Each takes and returns a tensor for each task. Whole ones are undefined on all ranks but the task's worker.
  static Tensors collect(const Round& round, const Tensors& shards);
  Tensors orthogonalise_in_batches(const ops::Backend& backend, const Round& round, const Tensors& wholes) const;
  static Tensors hand_back(const Round& round, const Tensors& wholes);

  bool split_;
  double momentum_;
  std::vector<Round> rounds_;
};

}  // namespace gloam
