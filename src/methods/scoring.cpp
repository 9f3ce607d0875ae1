#include "methods/scoring.h"

#include "objectives/sft.h"

namespace gloam {
namespace {

constexpr int64_t kMicroBatchesPerStage = 2;  // in one batch, so that a pipeline is busy for most of it
// For each context rank. A step bounds the micro-batches of training, but here nothing else would.
constexpr int64_t kMostMicroBatchTokens = 65536;

template <typename SampleAt>
Batch fill_batch(Range indices, int64_t room, const SampleAt& sample_at) {
  std::vector<Sample> samples;
  for (int64_t index = indices.begin; index < indices.end && room > 0; ++index) {
    room -= samples.emplace_back(sample_at(index)).size();
  }
  return Batch(std::move(samples));
}

}  // namespace

int64_t tokens_to_score_at_once(const Engine& engine, int64_t longest_sample) {
  const Mesh& mesh = engine.model().mesh();
  const int64_t micro_batch = std::min(engine.micro_batch_tokens(), kMostMicroBatchTokens * mesh.context.size());
  return std::max(micro_batch, longest_sample) * mesh.data.size() * mesh.pipeline.size() * kMicroBatchesPerStage;
}

Batch next_batch(const Dataset& dataset, int64_t first, const Engine& engine) {
  return fill_batch({first, dataset.size()}, tokens_to_score_at_once(engine, dataset.longest()),
                    [&](int64_t index) { return dataset.sample(index); });
}

// A part is larger than those of a dataset, since a reference's or an offloaded weight travels once for each.
Tensor Scorer::logprobs(const Batch& batch, const LogprobsOptions& options) {
  constexpr int64_t kRoundsInAPart = 8;
  const int64_t room = kRoundsInAPart * tokens_to_score_at_once(*engine_, std::ranges::max(batch.lengths()));
  Tensors parts;
  for (Range left{0, std::ssize(batch.samples())}; !left.empty();) {
    const Batch part = fill_batch(left, room, [&](int64_t index) { return batch.samples()[index]; });
    parts.push_back(engine_->logprobs(part, options));
    left.begin += std::ssize(part.samples());
  }
  return at::cat(parts);
}

void Evaluation::add(const Sample& sample, const Tensor& logprobs) {
  ++samples;
  tokens += sample.size();
  labelled_tokens += sample.labelled();
  const Tensor weights = sample.column(kWeightsColumn);
  summed_loss -= (weights.defined() ? logprobs * weights.roll(-1) : logprobs).sum(at::kDouble).item<double>();
}

double measure_objective(const Dataset& dataset, bool needs_labels, Engine& engine) {
  double sum = 0;
  double tokens = 0;
  for (int64_t first = 0; first < dataset.size();) {
    const Batch batch = next_batch(dataset, first, engine);
    first += std::ssize(batch.samples());
    if (needs_labels && batch.labelled() == 0) continue;
    sum += engine.backward(batch, Sft(batch)).whole_loss() * static_cast<double>(batch.tokens());
    engine.discard_gradients();
    tokens += static_cast<double>(batch.tokens());
  }
  return sum / tokens;
}

}  // namespace gloam
