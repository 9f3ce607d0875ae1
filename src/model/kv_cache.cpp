#include "model/kv_cache.h"

#include "device/gpu.h"
#include "ops/scatter.h"
#include "parallel/token_layout.h"

namespace gloam {
namespace {

// A GPU's kernels multiply whole tiles, so even unused rows must be finite.
const Tensor& made_if_new(Tensor& table, int64_t rows, at::IntArrayRef row_shape, const at::TensorOptions& options) {
  if (table.defined()) return table;
  Shape shape{rows};
  shape.insert(shape.end(), row_shape.begin(), row_shape.end());
  return table = at::zeros(shape, options);
}

}  // namespace

KvCache::Slot KvCache::allocate() {
  const auto region = std::ranges::find(regions_, false, &Region::taken);
  require(region != regions_.end(), "the KV cache has no free slot");
  region->taken = true;
  return region - regions_.begin();
}

KvCache::Slot KvCache::copy(Slot source) {
  const Slot slot = allocate();
  grow(slot, regions_[source].tokens);
  copy_keys(first_key(source), first_key(slot), regions_[source].tokens);
  for (const auto& [owner, table] : states_) table[slot].copy_(table[source]);
  return slot;
}

void KvCache::grow(Slot slot, int64_t tokens) {
  Region& region = regions_[slot];
  if (tokens > region.capacity) {
    region.capacity = with_spare_rows(tokens);
    if (first_unused_row_ + region.capacity > rows_) {
      compact();
    } else {
      copy_keys(region.first_key, first_unused_row_, region.tokens);
      region.first_key = std::exchange(first_unused_row_, first_unused_row_ + region.capacity);
    }
  }
  region.tokens = tokens;
}

const Tensor& KvCache::keys(const void* owner, at::IntArrayRef row_shape, const at::TensorOptions& options) {
  return made_if_new(keys_[owner], rows_, row_shape, options);
}

const Tensor& KvCache::states(const void* owner, at::IntArrayRef shape, const at::TensorOptions& options) {
  return made_if_new(states_[owner], std::ssize(regions_), shape, options);
}

void KvCache::copy_keys(int64_t from, int64_t to, int64_t count) {
  if (count == 0) return;
  for (const auto& [owner, table] : keys_) table.narrow(0, to, count).copy_(table.narrow(0, from, count));
}

// One table at a time is held twice.
void KvCache::compact() {
  std::vector<int64_t> sources;
  for (Region& region : regions_) {
    const int64_t old_first_key = std::exchange(region.first_key, std::ssize(sources));
    for (int64_t token = 0; token < region.tokens; ++token) sources.push_back(old_first_key + token);
    sources.resize(region.first_key + region.capacity);
  }
  first_unused_row_ = std::ssize(sources);
  rows_ = with_spare_rows(first_unused_row_);
  sources.resize(rows_);
  const Tensor index = index_tensor(sources, compute_device());
  for (auto& [owner, table] : keys_) table = table.index_select(0, index);
}

CachedRuns::CachedRuns(KvCache& cache, Phase phase, const std::vector<Part>& parts) : cache_(&cache), phase_(phase) {
  int64_t row = 0;
  for (const auto& [slot, positions] : parts) {
    require(decodes() ? positions.size() == 1 : positions.begin == 0 || runs_.empty(),
            "a run does not fit the phase of its micro-batch");
    runs_.push_back({{row, row + positions.size()}, positions.begin, cache.first_key(slot)});
    slots_.push_back(slot);
    row += positions.size();
  }
  device_slots_ = index_tensor(slots_, compute_device());
  table_rows_ = index_tensor(rows_in_micro_batch(runs_), compute_device());
}

ops::Runs CachedRuns::layout_runs() const {
  ops::Runs runs = runs_;
  if (decodes()) return runs;
  int64_t keys = 0;
  for (ops::Run& run : runs) run.first_key = std::exchange(keys, keys + run.reach());
  return runs;
}

Tensor CachedRuns::all_keys(const void* owner, const Tensor& keys) const {
  Tensor table = store_keys(owner, table_rows_, keys);
  if (decodes()) return table;
  if (runs_.empty() || runs_.front().position == 0) return keys;
  return at::cat({table.narrow(0, runs_.front().first_key, runs_.front().position), keys});
}

Tensor CachedRuns::store_keys(const void* owner, const Tensor& table_rows, const Tensor& keys) const {
  const Tensor& table = cache_->keys(owner, keys.sizes().slice(1), keys.options());
  ops::scatter_rows(table, table_rows, keys);
  return table;
}

Tensor CachedRuns::exchange_history(const void* owner, const Tensor& x, int64_t count) const {
  const Tensor before = states(owner, {count, x.size(1)}, x.options()).index_select(0, device_slots_);
  std::vector<int64_t> last_rows;  // in `x` and then `before`
  int64_t end_of_history = x.size(0);
  for (const ops::Run& run : runs_) {
    end_of_history += count;
    for (int64_t row = run.rows.end - count; row < run.rows.end; ++row) {
      last_rows.push_back(row >= run.rows.begin ? row : end_of_history + row - run.rows.begin);
    }
  }
  const Tensor all = at::cat({x, before.flatten(0, 1)});
  store_states(owner, all.index_select(0, index_tensor(last_rows, x.device())).view(before.sizes()));
  return before.flatten(0, 1);
}

void CachedRuns::store_states(const void* owner, const Tensor& states) const {
  ops::scatter_rows(cache_->states(owner, states.sizes().slice(1), states.options()), device_slots_, states);
}

}  // namespace gloam
