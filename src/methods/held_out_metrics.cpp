#include "methods/held_out_metrics.h"

namespace gloam {
namespace {

// The positions of labels go in bands: 1 to 15, and then from each power of two to the next.
class ByPosition {
 public:
  void add(const Sample& sample, const Tensor& logprobs) {
    for (size_t band = 0; positions_of(band).begin < sample.size(); ++band) {
      const Range labels = positions_of(band).overlap({0, sample.size()});
      const Range rows{labels.begin - 1, labels.end};
      Tensor own = rows_of(logprobs, rows).clone();
      own[-1] = 0;  // that row predicts a label of the next band
      if (band == bands_.size()) bands_.emplace_back();
      bands_[band].add(sample.part(rows.begin, rows.size()), own);
    }
  }

  Json losses() const {
    Json losses = Json::object();
    for (size_t band = 0; band < bands_.size(); ++band) {
      const Range positions = positions_of(band);
      if (bands_[band].labelled_tokens > 0) {
        losses[concat(positions.begin, "-", positions.end - 1)] = bands_[band].loss();
      }
    }
    return losses;
  }

 private:
  static Range positions_of(size_t band) {
    const auto end = static_cast<int64_t>(uint64_t{16} << band);
    return {band == 0 ? 1 : end / 2, end};
  }

  std::vector<Evaluation> bands_;
};

}  // namespace

Json held_out_metrics(const Dataset& dataset, Engine& engine) {
  Evaluation whole;
  std::vector<Evaluation> by_source(dataset.sources().size());
  ByPosition by_position;
  std::unique_ptr<BatchMetrics> own_measures;
  const auto score = [&](const Batch& batch) {
    if (!engine.loss_terms().has_own_measures()) return engine.score(batch);
    const BatchMetrics metrics = engine.measure(batch);
    if (own_measures) own_measures->join(metrics);
    if (!own_measures) own_measures = std::make_unique<BatchMetrics>(metrics);
    return Scores{metrics.logprobs(), metrics.hits()};
  };
  while (whole.samples < dataset.size()) {
    const Batch batch = next_batch(dataset, whole.samples, engine);
    const Scores scores = score(batch);
    whole.add_hits(scores.hits);
    const Tensors logprobs = scores.logprobs.split_with_sizes(batch.lengths());
    for (size_t index = 0; const Sample& sample : batch.samples()) {
      by_source[dataset.source_of(whole.samples)].add(sample, logprobs[index]);
      by_position.add(sample, logprobs[index]);
      whole.add(sample, logprobs[index++]);
    }
  }

  Json metrics{
      {"loss", whole.loss()}, {"labelled_tokens", whole.labelled_tokens}, {"loss_by_position", by_position.losses()}};
  for (size_t source = 0; by_source.size() > 1 && source < by_source.size(); ++source) {
    if (by_source[source].labelled_tokens > 0) {
      metrics["loss_by_dataset"][dataset.sources()[source].name] = by_source[source].loss();
    }
  }
  if (own_measures) metrics.update(own_measures->metrics());
  metrics["token_accuracy"] = whole.accuracy();
  return metrics;
}

}  // namespace gloam
