// What the layers are told about the tokens that go through them together. It is the same for every layer.
#pragma once

#include <limits>
#include <optional>

#include "model/kv_cache.h"
#include "ops/memo.h"
#include "ops/rowwise.h"
#include "ops/top_k.h"
#include "parallel/differentiable.h"
#include "parallel/token_layout.h"

namespace gloam {

enum class AttentionForm : uint8_t { kAuto, kAbsorbed, kExpanded };

// More would leave a GPU idle, since a recurrence has few heads and is serial in each.
inline constexpr int64_t kNestedParts = 2;

// For the routers' losses. Rows that take no part in them have the sample `lengths.size(0) - 1`, which is no real one.
struct RoutedSamples {
  Tensor of_row;   // [own rows], int64: the index of its sample in the micro-batch
  Tensor lengths;  // [samples + 1], float32: how many rows of each take part, on all ranks together
  bool balances;
};

struct MicroBatch {
  TokenLayout layout;
  Tensor ids;          // [rows], int64
  ops::Angles angles;  // for the rows
  AttentionForm attention = AttentionForm::kAuto;
  std::optional<CachedRuns> cache{};  // in generation
  bool nested = false;                // --recompute nested
  bool keeps_scores = false;          // see ops::Savings
  bool dense = false;                 // sparse attention takes every earlier token
  bool wants_peaks = false;           // see SideResults

  // While the indexers train: the queries that teach them, as runs of the own rows.
  std::optional<ops::Runs> indexer_loss_runs{};
  std::optional<RoutedSamples> routed_samples{};
  Tensor dropout_seeds{};      // for the rows, in a pass with dropout: see model/dropout.h
  bool only_measured = false;  // no backward pass follows

  // A pass without autograd leaves them to its recomputation.
  bool wants_side_losses() const { return only_measured || at::GradMode::is_enabled(); }
  bool decodes() const { return cache && cache->decodes(); }

  // What the attention operations raise to their heads' largest logits. It is undefined if those are not wanted.
  Tensor new_peaks(int64_t heads) const {
    return wants_peaks ? at::full({heads}, std::numeric_limits<float>::lowest(), float32_like(ids)) : Tensor();
  }

  // For the part of a mixer that has its wide activations. `compute` may be called again in the backward pass.
  Tensor mix(const Tensors& inputs, const Computation& compute) const {
    return nested ? recomputed(inputs, compute) : compute(inputs);
  }

  // The same for a result whose `count` rows or heads, along `dimension`, are independent. `compute` gives a range of
  // them, and under --recompute nested is asked for kNestedParts ranges in turn.
  using PartComputation = std::function<Tensor(const Tensors& inputs, Range part)>;
  Tensor mix_in_parts(const Tensors& inputs, int64_t dimension, int64_t count, const PartComputation& compute) const;

  // From a layer's keys for this rank's rows, to all the keys that the layout's runs refer to.
  Tensor all_keys(const void* layer, const Tensor& keys) const {
    return cache ? cache->all_keys(layer, keys) : layout.rows_to_micro_batch(keys);
  }
};

// A layer's top-k choices. One that is defined on the way in is replayed, and one that is not is made and recorded.
struct Choices {
  Tensor selection;       // [rows, slots], int32, if the layer has an indexer and a sample is long enough to need it
  Tensor experts;         // [own rows, experts for each token], int64
  Tensor favourites{};    // like `experts`, but by the plain scores alone, for the balance loss
  Tensor loads{};         // [parts of those rows, experts], on the host: how many rows chose each
  bool audit = false;     // whether to measure how far the replayed ones are from what the layer would choose
  double regret = 0;      // that measure: see ops::regret
  bool has_gaps = false;  // whether `experts` has rows of -1, which are still to be chosen
  std::shared_ptr<ops::Memo> memo{};  // under --recompute partial: other results that are replayed with these
};

// What a layer finds beside its output, on this rank's part of a micro-batch. Each is undefined unless the micro-batch
// asks for it.
struct SideResults {
  Tensor peak_logits{};  // [this rank's heads]
  // The losses are summed over the own rows: see MicroBatch::wants_side_losses.
  Tensor indexer_loss{};
  Tensor recall{};  // with that loss: see ops::attention_recall
  Tensor balance_loss{};
  Tensor router_z_loss{};
};

// All that passes from one layer to the next.
struct State {
  // [resident rows, hidden size], or between layers with hyper-connections [resident rows, streams, hidden size]
  Tensor hidden;
  Tensor selection;  // for layers that share an earlier one's; undefined if every query attends to all that it sees
  ops::IndexerInputs scoring{};  // while the indexers train: what made that selection, as ops::Student has it
  SideResults side{};            // of the layer that returned this state
};

}  // namespace gloam
