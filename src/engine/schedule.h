// The order in which a rank runs its units on a step's micro-batches.
#pragma once

#include <span>
#include <vector>

#include "base/range.h"

namespace gloam {

struct Item {
  int64_t micro_batch;
  int64_t unit;
  bool backward;
  bool holds_gradients = false;  // those for the stage before are sent only once its next micro-batch has been received
  int64_t variant = 0;           // see `variants_schedule`
};

// Forward items only.
std::vector<Item> inference_schedule(int64_t micro_batches, Range units);

// Forward items for variants of the model, which each leave variant 0 at their `first_units`. Until there they share
// its activations. Every stage sends the variants on in one order: as they left, and then variant 0.
std::vector<Item> variants_schedule(int64_t micro_batches, Range units, std::span<const int64_t> first_units);

// All micro-batches go through a unit before any goes through the next, so that its weights are fetched once each way.
// If `ends_with_head`, the last unit runs each micro-batch forward and backward in turn, which keeps one micro-batch's
// gradients of it.
std::vector<Item> schedule_by_unit(int64_t micro_batches, Range units, bool training, bool ends_with_head);

// One forward, one backward (1F1B): a stage runs ahead by a micro-batch for each of the `later_stages`, and then
// alternates. Holding gradients gives both ends of a link one order of messages, which NCCL needs. It costs no time,
// since the stage before sends that micro-batch before it asks for the gradients.
std::vector<Item> training_schedule(int64_t micro_batches, Range units, int64_t later_stages);

}  // namespace gloam
