// Sorting tokens by the experts that they chose, and summing the experts' answers back.
#pragma once

#include "ops/backend.h"
#include "tensor/tensor.h"

namespace gloam::ops {

// Each (token, choice) has a slot. Slots are ordered by expert, and an expert's by token.
class Dispatch {
 public:
  // experts: [tokens, choices], int64
  Dispatch(const Backend& backend, const Tensor& experts);

  // [experts + 1], int64: the first slot of each, and then the number of slots
  Tensor borders(int64_t experts) const;

  // [tokens, width] to [slots, width]
  Tensor spread(const Tensor& x) const;
  // [tokens, choices] to [slots]
  Tensor by_slot(const Tensor& values) const;
  // [slots, width] to [tokens, width], summed in float32 in the order of a token's choices
  Tensor collect(const Tensor& x) const;

 private:
  Tensor copy_to_slots(const Tensor& x) const;
  Tensor sum_over_slots(const Tensor& x) const;

  Backend backend_;
  Tensor expert_of_slot_;  // [slots]
  Tensor choice_of_slot_;  // [slots], counting through all tokens' choices
  Tensor slot_of_choice_;  // [tokens, choices]
};

}  // namespace gloam::ops
