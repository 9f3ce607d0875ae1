#include "model/micro_batch.h"

namespace gloam {

Tensor KvCache::extend(const void* owner, const Tensor& rows) {
  Entry& entry = entries_[owner];
  const Range added{entry.rows, entry.rows + rows.size(0)};
  if (!entry.storage.defined() || entry.storage.size(0) < added.end) {
    const Tensor grown = at::empty(resized(rows.sizes(), 0, 2 * added.end), rows.options());
    if (entry.rows > 0) rows_of(grown, {0, entry.rows}).copy_(rows_of(entry.storage, {0, entry.rows}));
    entry.storage = grown;
  }
  rows_of(entry.storage, added).copy_(rows);
  entry.rows = added.end;
  return rows_of(entry.storage, {0, entry.rows});
}

Tensor MicroBatch::mix_in_parts(const Tensors& inputs, int64_t dimension, int64_t count,
                                const PartComputation& compute) const {
  const int64_t parts = nested && count >= kNestedParts ? kNestedParts : 1;
  Tensors results;
  for (int64_t index = 0; index < parts; ++index) {
    const Range part = share(count, parts, index);
    results.push_back(mix(inputs, [compute, part](const Tensors& given) { return compute(given, part); }));
  }
  return parts == 1 ? results.front() : at::cat(results, dimension);
}

}  // namespace gloam
