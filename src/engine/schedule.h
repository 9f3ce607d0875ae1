// The order in which a rank runs its units on a step's passes.
#pragma once

#include <vector>

#include "base/range.h"

namespace gloam {

struct Item {
  int64_t pass;
  int64_t unit;
  bool backward;
  bool holds_gradients = false;  // those for the stage before are sent only once its next pass has been received
};

// Forward items only.
std::vector<Item> inference_schedule(int64_t passes, Range units);

// All passes go through a unit before any goes through the next, so that its weights are fetched once each way. If
// `ends_with_head`, the last unit runs each pass forward and backward in turn, which keeps one pass's gradients of it.
std::vector<Item> schedule_by_unit(int64_t passes, Range units, bool training, bool ends_with_head);

// One forward, one backward (1F1B): a stage runs ahead by a pass for each of the `later_stages`, and then alternates.
// Holding gradients gives both ends of a link one order of messages, which NCCL needs. It costs no time, since the
// stage before sends that pass before it asks for the gradients.
std::vector<Item> training_schedule(int64_t passes, Range units, int64_t later_stages);

}  // namespace gloam
