#include "tasks/coverage.h"

namespace gloam {
namespace {

// An indexer's scores pass through a ReLU, which may be shut for every key of a few queries.
constexpr int64_t kEnoughIndexerQueries = 8;

// The position of the first token that differs from those before it. Until then all keys are alike.
int64_t first_change(const Sample& sample) {
  return std::ranges::adjacent_find(sample.ids, std::not_equal_to()) - sample.ids.begin() + 1;
}

int64_t labels_from(const Sample& sample, int64_t position) {
  return position < sample.size() ? sample.labelled() - sample.first(position).labelled() : 0;
}

}  // namespace

// The row at position p predicts the token at p + 1. In the MTP block it holds that token too, and predicts the next.
// An indexer needs no label, but two whole pools to choose from.
Coverage::Coverage(const Model& model, const Batch& batch) : model_(&model) {
  const int64_t pool_size = model.config().size("index_kpool", 1);
  for (const Sample& sample : batch.samples()) {
    const int64_t first_choice = first_change(sample);
    const int64_t first_choice_of_pools = round_up(std::max(first_choice + 1, 2 * pool_size), pool_size) - 1;
    layers_.attention += labels_from(sample, first_choice + 1);
    layers_.indexers += std::max<int64_t>(sample.size() - first_choice_of_pools, 0);
    mtp_.attention += labels_from(sample, first_choice + 2);
    mtp_.indexers += std::max<int64_t>(sample.size() - 1 - first_choice_of_pools, 0);
  }
}

bool Coverage::exercises_what_trains() const {
  return std::ranges::any_of(model_->registry().parameters,
                             [&](const Parameter& parameter) { return parameter.trainable && exercises(parameter); });
}

bool Coverage::surely_exercises(const Parameter& parameter) const {
  return count_for(parameter) >= (parameter.role == Role::kIndexer ? kEnoughIndexerQueries : 1);
}

int64_t Coverage::count_for(const Parameter& parameter) const {
  const Counts& counts = parameter.in_mtp_block ? mtp_ : layers_;
  return parameter.role == Role::kIndexer ? counts.indexers : counts.attention;
}

}  // namespace gloam
