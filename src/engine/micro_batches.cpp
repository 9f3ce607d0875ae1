#include "engine/micro_batches.h"

#include <numeric>

#include "device/gpu.h"
#include "ops/attention.h"

namespace gloam {
namespace {

// In these three, `samples` has one for each run, and nothing is read beyond a sample's end.
std::vector<int64_t> ids_ahead(const ops::Runs& runs, const std::vector<const Sample*>& samples, int64_t ahead) {
  std::vector<int64_t> ids;
  for (size_t index = 0; index < runs.size(); ++index) {
    for (int64_t position = runs[index].position; position < runs[index].reach(); ++position) {
      ids.push_back(samples[index]->ids[std::min(position + ahead, samples[index]->size() - 1)]);
    }
  }
  return ids;
}

Targets targets_ahead(const ops::Runs& runs, const std::vector<const Sample*>& samples, int64_t ahead,
                      Predict predict) {
  std::vector<int64_t> rows;
  std::vector<int64_t> ids;
  for (size_t index = 0; index < runs.size(); ++index) {
    const std::span<const int32_t> wanted = predict == Predict::kLabels ? samples[index]->labels : samples[index]->ids;
    for (int64_t row = runs[index].rows.begin; row < runs[index].rows.end; ++row) {
      const int64_t position = runs[index].position_of(row) + ahead;
      if (position >= std::ssize(wanted) || wanted[position] == kNoLabel) continue;
      rows.push_back(row);
      ids.push_back(wanted[position]);
    }
  }
  return {index_tensor(rows, compute_device()), index_tensor(ids, compute_device())};
}

// Without the rows that have no token so far ahead.
ops::Runs runs_ahead(ops::Runs runs, const std::vector<const Sample*>& samples, int64_t ahead) {
  for (size_t index = 0; index < runs.size(); ++index) {
    ops::Run& run = runs[index];
    run.rows.end -= std::clamp<int64_t>(run.reach() + ahead - samples[index]->size(), 0, run.rows.size());
  }
  return runs;
}

// `lengths` are those of the micro-batch's samples.
RoutedSamples routed_samples(const ops::Runs& own, int64_t own_rows, const std::vector<int64_t>& lengths, int64_t ahead,
                             bool balances) {
  std::vector<int64_t> first_keys(lengths.size());
  std::exclusive_scan(lengths.begin(), lengths.end(), first_keys.begin(), int64_t{0});
  const Tensor of_row = at::full({own_rows}, std::ssize(lengths), at::kLong);
  for (const ops::Run& run : own) {
    rows_of(of_row, run.rows).fill_(std::ranges::lower_bound(first_keys, run.first_key) - first_keys.begin());
  }
  const Tensor rows = at::cat({index_tensor(lengths) - ahead, index_tensor({1})}).clamp_min(1).to(at::kFloat);
  return {upload(of_row, compute_device()), upload(rows, compute_device()), balances};
}

// A row of the batch is one position of one sample. Its id tells apart the batches that a step may be given in turn.
Tensor token_seeds(uint64_t seed, std::vector<int64_t> batch_rows, const std::vector<int64_t>& ids) {
  for (size_t row = 0; row < ids.size(); ++row) batch_rows[row] += ids[row] * (int64_t{1} << 40U);
  return dropout_seeds(seed, batch_rows);
}

}  // namespace

LabelledMicroBatch pack_micro_batch(const Batch& batch, const MicroBatchMembers& members, const Model& model,
                                    const ExecutionSettings& settings, Predict predict, const LossTerms* terms,
                                    std::optional<uint64_t> dropout_seed) {
  std::vector<int64_t> lengths;
  std::unordered_map<int64_t, int64_t> sample_at_key;
  int64_t first_key = 0;
  for (const int64_t member : members) {
    sample_at_key[first_key] = member;
    first_key += lengths.emplace_back(batch.lengths()[member]);
  }
  const TokenLayout layout(lengths, model.mesh());

  std::vector<int64_t> batch_rows;
  std::vector<const Sample*> samples;
  for (const ops::Run& run : layout.runs()) {
    const int64_t member = sample_at_key.at(run.first_key);
    samples.push_back(&batch.samples()[member]);
    for (int64_t position = run.position; position < run.reach(); ++position) {
      batch_rows.push_back(batch.tokens_of(member).begin + position);
    }
  }
  const Tensor seeds =
      dropout_seed ? token_seeds(*dropout_seed, batch_rows, ids_ahead(layout.runs(), samples, 0)) : Tensor();
  const auto inputs_ahead = [&](int64_t ahead) {
    MicroBatch inputs = model.make_micro_batch(layout, ids_ahead(layout.runs(), samples, ahead), settings.attention);
    inputs.dropout_seeds = seeds;
    if (terms == nullptr) return inputs;
    inputs.nested = ahead == 0 && settings.recompute == Recompute::kNested;  // the MTP block is never recomputed
    inputs.keeps_scores = settings.keeps_scores;
    inputs.wants_peaks = terms->peak_logits;
    const ops::Runs own = runs_within(runs_ahead(layout.runs(), samples, ahead), layout.own_rows());
    if (terms->indexer_coefficient > 0) inputs.indexer_loss_runs = own;
    if (terms->has_router_losses()) {
      inputs.routed_samples =
          routed_samples(own, layout.own_rows().size(), lengths, ahead, terms->balance_coefficient > 0);
    }
    return inputs;
  };
  LabelledMicroBatch packed{inputs_ahead(0), targets_ahead(layout.runs(), samples, 1, predict),
                            index_tensor(batch_rows, compute_device())};
  for (int64_t step = 1; terms != nullptr && step <= model.mtp_steps(); ++step) {
    const Tensor real_rows = at::zeros({layout.rows()}, at::kBool);
    for (const ops::Run& run : runs_ahead(layout.runs(), samples, step)) rows_of(real_rows, run.rows).fill_(true);
    packed.mtp.push_back({inputs_ahead(step), targets_ahead(layout.runs(), samples, step + 1, predict),
                          upload(real_rows, compute_device())});
    if (const Tensor weights = batch.weights_ahead(step + 1); weights.defined()) {
      packed.mtp.back().weights = upload(weights.index_select(0, index_tensor(batch_rows)), compute_device())
                                      .index_select(0, packed.mtp.back().targets.rows);
    }
  }
  return packed;
}

}  // namespace gloam
