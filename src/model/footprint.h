// What a block costs in a training micro-batch, known before any tensor exists. The estimates of plan/ go by it.
#pragma once

#include "model/micro_batch.h"

namespace gloam {

inline double float_bytes(int64_t elements) { return 4 * static_cast<double>(elements); }

struct MicroBatchShape {
  int64_t length;       // of its samples
  at::ScalarType type;  // of its activations
  AttentionForm attention;
  bool gpu;
  bool spreads_experts;
  bool nested;  // see MicroBatch
  bool keeps_scores = false;
  int64_t tensor_ranks = 1;
  bool splits_context = false;
  int64_t rows = 1;  // that a rank routes

  double bytes_of(int64_t activations) const {
    return static_cast<double>(activations) * static_cast<double>(at::elementSize(type));
  }
};

// Bytes for each token, summed over the tensor-parallel ranks unless it says otherwise.
struct Footprint {
  double kept = 0;        // until the backward pass
  double kept_whole = 0;  // the same, but whole on every tensor-parallel rank
  double passing = 0;     // the most that its temporaries add at one time
  double choices = 0;     // what later layers or the backward pass need even under recomputation, such as top-k choices

  double summed = 0;  // what goes into and out of its split part, and so between tensor-parallel ranks
  double keys = 0;    // what each context-parallel rank holds of every token of the micro-batch
  double routed = 0;  // what goes to the experts, which send as much back

  double state = 0;  // bytes for each sequence, and not for each token, that generation keeps beside the keys

  // The multiply-adds of its forward pass, beyond one for each element of the matrices that every token meets.
  struct Arithmetic {
    double experts = 0;
    double attention = 0;
    double recurrence = 0;
    double indexer = 0;  // which has no backward pass, and is never repeated

    Arithmetic operator+(const Arithmetic& other) const {
      return {experts + other.experts, attention + other.attention, recurrence + other.recurrence,
              indexer + other.indexer};
    }
  } arithmetic{};

  // Bytes in all, and not for each token, that its kernels take on a GPU.
  double scratch = 0;

  // What --recompute partial keeps, and what it need not repeat for that.
  struct Memo {
    double bytes = 0;
    Arithmetic arithmetic{};
  } memo{};

  // A mixer under --recompute nested: what it keeps outside MicroBatch::mix, and the share of the rest, and of its
  // temporaries, that exists at one time.
  struct Nesting {
    double kept = 0;
    double share = 1;
  } nesting{};
};

}  // namespace gloam
