#include "engine/micro_batches.h"

#include "device/gpu.h"
#include "ops/attention.h"

namespace gloam {
namespace {

// In both, `samples` has one for each run, and nothing is read beyond a sample's end.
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

}  // namespace

LabelledMicroBatch pack_micro_batch(const Batch& batch, const MicroBatchMembers& members, const Model& model,
                                    const ExecutionSettings& settings, Predict predict, const LossTerms* training) {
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
  const auto inputs_ahead = [&](int64_t ahead, const ops::Runs& real_runs) {
    MicroBatch inputs = model.make_micro_batch(layout, ids_ahead(layout.runs(), samples, ahead), settings.attention);
    if (training == nullptr) return inputs;
    inputs.nested = ahead == 0 && settings.recompute == Recompute::kNested;  // the MTP block is never recomputed
    inputs.wants_peaks = training->peak_logits;
    if (training->indexer_coefficient > 0) inputs.indexer_loss_runs = runs_within(real_runs, layout.own_rows());
    return inputs;
  };
  LabelledMicroBatch packed{inputs_ahead(0, layout.runs()), targets_ahead(layout.runs(), samples, 1, predict),
                            index_tensor(batch_rows, compute_device())};
  if (training == nullptr || !model.decoder().mtp) return packed;

  ops::Runs real_runs = layout.runs();
  std::vector<int64_t> real_rows(layout.rows(), 1);
  for (size_t index = 0; index < samples.size(); ++index) {
    if (real_runs[index].reach() == samples[index]->size()) real_rows[--real_runs[index].rows.end] = 0;
  }
  packed.mtp = {inputs_ahead(1, real_runs), targets_ahead(layout.runs(), samples, 2, predict),
                index_tensor(real_rows, compute_device()).to(at::kBool)};
  if (const Tensor weights = batch.weights_ahead(2); weights.defined()) {
    packed.mtp->weights = upload(weights.index_select(0, index_tensor(batch_rows)), compute_device())
                              .index_select(0, packed.mtp->targets.rows);
  }
  return packed;
}

}  // namespace gloam
