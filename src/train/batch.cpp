#include "train/batch.h"

#include "device/gpu.h"
#include "ops/attention.h"

namespace gloam {

Batch::Batch(std::vector<Sample> samples) : samples_(std::move(samples)) {
  for (const Sample& sample : samples_) {
    lengths_.push_back(sample.size());
    starts_.push_back(starts_.back() + sample.size());
    labelled_ += sample.labelled();
  }
}

PackedPass Batch::make_pass(const PassMembers& members, const Model& model, AttentionForm attention,
                            Predict predict) const {
  std::vector<int64_t> lengths;
  std::unordered_map<int64_t, int64_t> sample_at_key;
  int64_t first_key = 0;
  for (const int64_t member : members) {
    lengths.push_back(lengths_[member]);
    sample_at_key[first_key] = member;
    first_key += lengths_[member];
  }
  TokenLayout layout(lengths, model.mesh());

  std::vector<int64_t> ids;
  std::vector<int64_t> batch_rows;
  std::vector<int64_t> target_rows;
  std::vector<int64_t> target_ids;
  for (const ops::Run& run : layout.runs()) {
    const int64_t member = sample_at_key.at(run.first_key);
    const Sample& sample = samples_[member];
    const std::span<const int32_t> wanted = predict == Predict::kLabels ? sample.labels : sample.ids;
    for (int64_t position = run.position; position < run.reach(); ++position) {
      if (position + 1 < sample.size() && wanted[position + 1] != kNoLabel) {
        target_rows.push_back(std::ssize(ids));
        target_ids.push_back(wanted[position + 1]);
      }
      ids.push_back(sample.ids[position]);
      batch_rows.push_back(starts_[member] + position);
    }
  }
  const at::Device device = compute_device();
  return {model.make_pass(std::move(layout), ids, attention),
          {index_tensor(target_rows, device), index_tensor(target_ids, device)},
          index_tensor(batch_rows, device)};
}

}  // namespace gloam
