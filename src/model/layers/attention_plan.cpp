#include "model/layers/attention_plan.h"

namespace gloam {
namespace {

void add(QuerySubset& subset, ops::Run run) {
  const int64_t first = std::ssize(subset.rows);
  for (int64_t row = run.rows.begin; row < run.rows.end; ++row) subset.rows.push_back(row);
  run.rows = {first, std::ssize(subset.rows)};
  if (!run.rows.empty()) subset.runs.push_back(run);
}

}  // namespace

AttentionPlan plan_attention(const ops::Runs& runs, int64_t crossover) {
  AttentionPlan plan;
  int64_t sample = -1;         // known by its first key
  int64_t first_expanded = 0;  // where that sample's keys start in `key_rows`
  for (const ops::Run& run : runs) {
    if (std::exchange(sample, run.first_key) != run.first_key) first_expanded = std::ssize(plan.key_rows);
    const int64_t border = run.rows.begin + std::clamp<int64_t>(crossover - run.position, 0, run.rows.size());
    const ops::Run early{{run.rows.begin, border}, run.position, first_expanded};
    add(plan.expanded, early);
    add(plan.absorbed, run.part({border, run.rows.end}));
    if (early.rows.empty()) continue;
    for (int64_t position = std::ssize(plan.key_rows) - first_expanded; position < early.reach(); ++position) {
      plan.key_rows.push_back(run.first_key + position);
    }
  }
  return plan;
}

}  // namespace gloam
