// What layers keep of the sequences that are being generated: keys for each token, and states for each sequence.
#pragma once

#include <map>

#include "ops/attention.h"

namespace gloam {

// A sequence has one slot for as long as it runs. Its keys are consecutive rows of each layer's table. When it outgrows
// them it moves to the table's end, and a full table is compacted. So memory follows the tokens that there are, and
// not the longest answer that is allowed.
class KvCache {
 public:
  using Slot = int64_t;

  explicit KvCache(int64_t slots) : regions_(slots) {}

  Slot allocate();
  Slot copy(Slot source);
  void free(Slot slot) { regions_[slot] = {}; }

  // Makes the sequence this long. Like `copy`, that may change any slot's first key.
  void grow(Slot slot, int64_t tokens);
  int64_t first_key(Slot slot) const { return regions_[slot].first_key; }

  // A layer's tables, which are made at their first use: [rows, ...] and [slots, ...]. The layer tells them apart by
  // an address of its own.
  const Tensor& keys(const void* owner, at::IntArrayRef row_shape, const at::TensorOptions& options);
  const Tensor& states(const void* owner, at::IntArrayRef shape, const at::TensorOptions& options);

 private:
  static constexpr int64_t kLeastSpareRows = 64;

  struct Region {
    bool taken = false;
    int64_t first_key = 0;
    int64_t tokens = 0;
    int64_t capacity = 0;
  };

  static int64_t with_spare_rows(int64_t rows) { return rows + std::max(rows / 4, kLeastSpareRows); }
  void copy_keys(int64_t from, int64_t to, int64_t count);
  void compact();

  std::vector<Region> regions_;  // by slot
  int64_t rows_ = kLeastSpareRows;
  int64_t first_unused_row_ = 0;
  std::map<const void*, Tensor> keys_;
  std::map<const void*, Tensor> states_;
};

// In prefill the runs are prompts, of which only the first may continue an earlier part. In decoding each has one
// token.
enum class Phase : uint8_t { kPrefill, kDecode };

// The runs of one micro-batch, as layers reach their slots through them.
class CachedRuns {
 public:
  struct Part {
    KvCache::Slot slot;
    Range positions;
  };

  CachedRuns(KvCache& cache, Phase phase, const std::vector<Part>& parts);

  bool decodes() const { return phase_ == Phase::kDecode; }
  const std::vector<KvCache::Slot>& slots() const { return slots_; }
  // With first keys in the cache's tables.
  const ops::Runs& runs() const { return runs_; }
  // With first keys in what `all_keys` returns. A prefill has its keys end to end, as a micro-batch in training does.
  ops::Runs layout_runs() const;

  // Stores the keys of the rows.
  Tensor all_keys(const void* owner, const Tensor& keys) const;
  // Stores other keys in these rows of the owner's table, and returns the table.
  Tensor store_keys(const void* owner, const Tensor& table_rows, const Tensor& keys) const;

  // [runs * count, channels]: the `count` rows before each run, in order. Those before a sequence's start are junk.
  // The last rows of `x` take their place.
  Tensor exchange_history(const void* owner, const Tensor& x, int64_t count) const;

  const Tensor& states(const void* owner, at::IntArrayRef shape, const at::TensorOptions& options) const {
    return cache_->states(owner, shape, options);
  }
  // One for each run.
  void store_states(const void* owner, const Tensor& states) const;

 private:
  KvCache* cache_;
  Phase phase_;
  ops::Runs runs_;
  std::vector<KvCache::Slot> slots_;
  Tensor device_slots_;  // [runs], int64
  Tensor table_rows_;    // [rows], int64
};

}  // namespace gloam
