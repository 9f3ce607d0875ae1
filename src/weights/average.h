// The mean of several checkpoints of one model, tensor by tensor.
#pragma once

#include "formats/checkpoint.h"

namespace gloam {

class Average {
 public:
  // Refuses any of `others` whose tensors differ from those of `first` in their names or shapes.
  Average(const Weights& first, std::span<const fs::path> others);

  // Whether a tensor can go as it came, which keeps a quantised one packed.
  bool is_same_in_all(const std::string& name) const;

  // In float32.
  Tensor of(const std::string& name) const;

 private:
  const Weights* first_;
  std::vector<Weights> others_;
};

}  // namespace gloam
