#include "model/micro_batch.h"

namespace gloam {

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
