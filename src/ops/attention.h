// Attention over packed samples, in memory linear in their length.
#pragma once

#include "kernels/visibility.h"
#include "ops/backend.h"
#include "ops/memo.h"
#include "tensor/tensor.h"

namespace gloam::ops {

using kernels::Run;
using Runs = std::vector<Run>;

struct Visibility {
  Runs runs;              // as kernels::Visibility describes them
  Tensor selection{};     // [queries, slots], int32, as in kernels::Selection; undefined for plain causal attention
  bool decoding = false;  // each run is one query, and no gradient is wanted
};

// Trades between time and memory, which change no bit. The references and LibTorch's flash attention make none.
struct Savings {
  Memo* memo = nullptr;  // for the output and its statistics

  // Gives the absorbed queries again, so that they need not be kept for the backward pass.
  std::function<Tensor()> rebuild_queries{};

  // Whether the CPU keeps MLA's scores where there is a selection, and so saves one of its seven matmuls.
  bool keeps_scores = false;
};

// Both forms take `peaks`: [heads], float32. If it is defined, each element is raised to the largest scaled logit
// that its head gives a key that is attended to. Repeating a call therefore changes nothing.

// queries: [queries, heads, key width]. keys: [keys, key heads, key width]. values: [keys, key heads, value width].
// Returns [queries, heads, value width].
Tensor flash_attention(const Backend& backend, const Tensor& queries, const Tensor& keys, const Tensor& values,
                       const Visibility& visibility, double scale, const Tensor& peaks = {},
                       const Savings& savings = {});

// The same for MLA's keys and values as `keys_and_values` takes them, which the CPU reads where they lie.
Tensor expanded_attention(const Backend& backend, const Tensor& queries, const Tensor& expanded,
                          const Tensor& rope_parts, const Visibility& visibility, double scale,
                          const Tensor& peaks = {}, const Savings& savings = {});

// queries: [queries, heads, latent]. rope_queries: [queries, heads, rope]. keys: [keys, latent + rope], whose latents
// are also the values. Returns [queries, heads, latent].
Tensor sparse_attention(const Backend& backend, const Tensor& queries, const Tensor& rope_queries, const Tensor& keys,
                        const Visibility& visibility, double scale, const Tensor& peaks = {},
                        const Savings& savings = {});

// What `keeps_scores` takes for one query of sparse attention, and for a sample's first queries in the expanded form.
int64_t kept_scores(int64_t heads, int64_t slots);
int64_t kept_expanded_scores(int64_t heads, int64_t queries);

// MLA's keys and values, each contiguous. expanded: [tokens, heads, a key's content and then a value]. rope_parts:
// [tokens, rope], which ends the key of every head.
Tensors keys_and_values(const Backend& backend, const Tensor& expanded, const Tensor& rope_parts, int64_t content);

// logits: [queries, heads], each the largest of a query and a head.
void raise_peaks(const Tensor& peaks, const Tensor& logits);

// Refuses runs that do not cover `queries` rows in order, or that reach past `keys` rows.
void check_runs(const char* operation, const Runs& runs, int64_t queries, int64_t keys);

// The runs, cut into blocks of at most `size` queries.
Runs blocks_of(const Runs& runs, int64_t size);

}  // namespace gloam::ops
