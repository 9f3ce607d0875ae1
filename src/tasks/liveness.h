// Stops a run in which a trainable tensor gets no gradient. The loss falls all the same in such a run, because the
// other tensors learn, so nothing else would show it.
#pragma once

#include "data/batch.h"
#include "model/model.h"

namespace gloam {

class Liveness {
 public:
  explicit Liveness(const Model& model);

  // After each step's backward pass, on all ranks. It watches each tensor in the first few steps whose samples surely
  // exercise it, or all those of a shorter run, and then fails with the names of the tensors, or of their key or value
  // rows, whose gradient was exactly zero in every one.
  void observe(const Batch& batch, bool last_step);

 private:
  // Routed experts of one layer are watched as one, since any of them may be idle.
  struct Subject {
    std::string name;
    std::vector<const Parameter*> parameters;
    std::vector<const Parameter*> partners;  // for factors A their Bs, without which they can get no gradient
    const Bands::Band* band = nullptr;
    int64_t steps = 0;  // in which it was watched
  };

  void watch(int64_t index);
  void judge(const std::vector<int64_t>& indices) const;

  const Model* model_;
  std::vector<Subject> subjects_;
  Tensor evidence_;  // [subjects, 2]: whether it has had a gradient, and whether one was due
};

}  // namespace gloam
